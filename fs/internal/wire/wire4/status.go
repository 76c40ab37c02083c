package wire4

import (
	"slices"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/nfsstat"
)

// A Status is an nfsstat4. Any but OK is an error.
type Status uint32

// These are the statuses that the code refers to. The rest have only a row in a table.
const (
	OK                   Status = 0
	ErrPerm              Status = 1
	ErrNoEnt             Status = 2
	ErrIO                Status = 5
	ErrNXIO              Status = 6
	ErrAccess            Status = 13
	ErrExist             Status = 17
	ErrXDev              Status = 18
	ErrIsDir             Status = 21
	ErrInval             Status = 22
	ErrFBig              Status = 27
	ErrNoSpc             Status = 28
	ErrROFS              Status = 30
	ErrNameTooLong       Status = 63
	ErrStale             Status = 70
	ErrBadHandle         Status = 10001
	ErrBadCookie         Status = 10003
	ErrNotSupp           Status = 10004
	ErrTooSmall          Status = 10005
	ErrServerFault       Status = 10006
	ErrBadType           Status = 10007
	ErrDelay             Status = 10008
	ErrSame              Status = 10009
	ErrDenied            Status = 10010
	ErrExpired           Status = 10011
	ErrLocked            Status = 10012
	ErrGrace             Status = 10013
	ErrShareDenied       Status = 10015
	ErrWrongSec          Status = 10016
	ErrClientIDInUse     Status = 10017
	ErrResource          Status = 10018
	ErrNoFileHandle      Status = 10020
	ErrMinorVersMismatch Status = 10021
	ErrStaleClientID     Status = 10022
	ErrStaleStateID      Status = 10023
	ErrOldStateID        Status = 10024
	ErrBadStateID        Status = 10025
	ErrNotSame           Status = 10027
	ErrSymlink           Status = 10029
	ErrAttrNotSupp       Status = 10032
	ErrNoGrace           Status = 10033
	ErrReclaimConflict   Status = 10035
	ErrBadXDR            Status = 10036
	ErrLocksHeld         Status = 10037
	ErrOpenMode          Status = 10038
	ErrBadOwner          Status = 10039
	ErrBadName           Status = 10041
	ErrOpIllegal         Status = 10044
	ErrAdminRevoked      Status = 10047
	ErrBadIOMode         Status = 10049
	ErrBadLayout         Status = 10050
	ErrBadSession        Status = 10052
	ErrBadSlot           Status = 10053
	ErrCompleteAlready   Status = 10054
	ErrConnNotBound      Status = 10055
	ErrLayoutTryLater    Status = 10058
	ErrLayoutUnavailable Status = 10059
	ErrNoMatchingLayout  Status = 10060
	ErrRecallConflict    Status = 10061
	ErrUnknownLayoutType Status = 10062
	ErrSeqMisordered     Status = 10063
	ErrSequencePos       Status = 10064
	ErrReqTooBig         Status = 10065
	ErrRepTooBig         Status = 10066
	ErrRepTooBigToCache  Status = 10067
	ErrRetryUncachedRep  Status = 10068
	ErrTooManyOps        Status = 10070
	ErrOpNotInSession    Status = 10071
	ErrClientIDBusy      Status = 10074
	ErrSeqFalseRetry     Status = 10076
	ErrBadHighSlot       Status = 10077
	ErrDeadSession       Status = 10078
	ErrEncrAlgUnsupp     Status = 10079
	ErrPNFSNoLayout      Status = 10080
	ErrNotOnlyOp         Status = 10081
	ErrWrongCred         Status = 10082
	ErrWrongType         Status = 10083
	ErrDelegRevoked      Status = 10087
	ErrUnionNotSupp      Status = 10090
	ErrNoXattr           Status = 10095
	ErrXattr2Big         Status = 10096
)

// statuses adds the rows of this version to those that it shares with the other.
var statuses = slices.Concat(nfsstat.Common, nfsstat.Table{
	{Status: uint32(ErrAccess), Name: "ACCESS", Errno: syscall.EACCES},
	{Status: uint32(ErrDelay), Name: "DELAY", Errno: syscall.EAGAIN},
	{Status: uint32(ErrSame), Name: "SAME", Errno: syscall.EIO},
	{Status: uint32(ErrDenied), Name: "DENIED", Errno: syscall.EAGAIN},
	{Status: uint32(ErrExpired), Name: "EXPIRED", Errno: syscall.EIO},
	{Status: uint32(ErrLocked), Name: "LOCKED", Errno: syscall.EACCES},
	{Status: uint32(ErrGrace), Name: "GRACE", Errno: syscall.EAGAIN},
	{Status: 10014, Name: "FHEXPIRED", Errno: syscall.ESTALE},
	{Status: uint32(ErrShareDenied), Name: "SHARE_DENIED", Errno: syscall.EACCES},
	{Status: uint32(ErrWrongSec), Name: "WRONGSEC", Errno: syscall.EPERM},
	{Status: uint32(ErrClientIDInUse), Name: "CLID_INUSE", Errno: syscall.EIO},
	{Status: uint32(ErrResource), Name: "RESOURCE", Errno: syscall.EIO},
	{Status: 10019, Name: "MOVED", Errno: syscall.EIO},
	{Status: uint32(ErrNoFileHandle), Name: "NOFILEHANDLE", Errno: syscall.EIO},
	{Status: uint32(ErrMinorVersMismatch), Name: "MINOR_VERS_MISMATCH", Errno: syscall.EPROTONOSUPPORT},
	{Status: uint32(ErrStaleClientID), Name: "STALE_CLIENTID", Errno: syscall.EIO},
	{Status: uint32(ErrStaleStateID), Name: "STALE_STATEID", Errno: syscall.EIO},
	{Status: uint32(ErrOldStateID), Name: "OLD_STATEID", Errno: syscall.EIO},
	{Status: uint32(ErrBadStateID), Name: "BAD_STATEID", Errno: syscall.EIO},
	{Status: 10026, Name: "BAD_SEQID", Errno: syscall.EIO},
	{Status: uint32(ErrNotSame), Name: "NOT_SAME", Errno: syscall.EIO},
	{Status: 10028, Name: "LOCK_RANGE", Errno: syscall.EIO},
	{Status: uint32(ErrSymlink), Name: "SYMLINK", Errno: syscall.ELOOP},
	{Status: 10030, Name: "RESTOREFH", Errno: syscall.EIO},
	{Status: 10031, Name: "LEASE_MOVED", Errno: syscall.EIO},
	{Status: uint32(ErrAttrNotSupp), Name: "ATTRNOTSUPP", Errno: syscall.EOPNOTSUPP},
	{Status: uint32(ErrNoGrace), Name: "NO_GRACE", Errno: syscall.EIO},
	{Status: 10034, Name: "RECLAIM_BAD", Errno: syscall.EIO},
	{Status: uint32(ErrReclaimConflict), Name: "RECLAIM_CONFLICT", Errno: syscall.EIO},
	{Status: uint32(ErrBadXDR), Name: "BADXDR", Errno: syscall.EIO},
	{Status: uint32(ErrLocksHeld), Name: "LOCKS_HELD", Errno: syscall.EIO},
	{Status: uint32(ErrOpenMode), Name: "OPENMODE", Errno: syscall.EACCES},
	{Status: uint32(ErrBadOwner), Name: "BADOWNER", Errno: syscall.EINVAL},
	{Status: 10040, Name: "BADCHAR", Errno: syscall.EINVAL},
	{Status: uint32(ErrBadName), Name: "BADNAME", Errno: syscall.EINVAL},
	{Status: 10042, Name: "BAD_RANGE", Errno: syscall.EINVAL},
	{Status: 10043, Name: "LOCK_NOTSUPP", Errno: syscall.ENOLCK},
	{Status: uint32(ErrOpIllegal), Name: "OP_ILLEGAL", Errno: syscall.EIO},
	{Status: 10045, Name: "DEADLOCK", Errno: syscall.EDEADLK},
	{Status: 10046, Name: "FILE_OPEN", Errno: syscall.EBUSY},
	{Status: uint32(ErrAdminRevoked), Name: "ADMIN_REVOKED", Errno: syscall.EIO},
	{Status: 10048, Name: "CB_PATH_DOWN", Errno: syscall.EIO},
	{Status: uint32(ErrBadIOMode), Name: "BADIOMODE", Errno: syscall.EIO},
	{Status: uint32(ErrBadLayout), Name: "BADLAYOUT", Errno: syscall.EIO},
	{Status: uint32(ErrBadSession), Name: "BADSESSION", Errno: syscall.EIO},
	{Status: uint32(ErrBadSlot), Name: "BADSLOT", Errno: syscall.EIO},
	{Status: uint32(ErrCompleteAlready), Name: "COMPLETE_ALREADY", Errno: syscall.EIO},
	{Status: uint32(ErrConnNotBound), Name: "CONN_NOT_BOUND_TO_SESSION", Errno: syscall.EIO},
	{Status: 10057, Name: "BACK_CHAN_BUSY", Errno: syscall.EIO},
	{Status: uint32(ErrLayoutTryLater), Name: "LAYOUTTRYLATER", Errno: syscall.EIO},
	{Status: uint32(ErrLayoutUnavailable), Name: "LAYOUTUNAVAILABLE", Errno: syscall.EIO},
	{Status: uint32(ErrNoMatchingLayout), Name: "NOMATCHING_LAYOUT", Errno: syscall.EIO},
	{Status: uint32(ErrRecallConflict), Name: "RECALLCONFLICT", Errno: syscall.EIO},
	{Status: uint32(ErrUnknownLayoutType), Name: "UNKNOWN_LAYOUTTYPE", Errno: syscall.EIO},
	{Status: uint32(ErrSeqMisordered), Name: "SEQ_MISORDERED", Errno: syscall.EIO},
	{Status: uint32(ErrSequencePos), Name: "SEQUENCE_POS", Errno: syscall.EIO},
	{Status: uint32(ErrReqTooBig), Name: "REQ_TOO_BIG", Errno: syscall.EIO},
	{Status: uint32(ErrRepTooBig), Name: "REP_TOO_BIG", Errno: syscall.EIO},
	{Status: uint32(ErrRepTooBigToCache), Name: "REP_TOO_BIG_TO_CACHE", Errno: syscall.EIO},
	{Status: uint32(ErrRetryUncachedRep), Name: "RETRY_UNCACHED_REP", Errno: syscall.EIO},
	{Status: uint32(ErrTooManyOps), Name: "TOO_MANY_OPS", Errno: syscall.EIO},
	{Status: uint32(ErrOpNotInSession), Name: "OP_NOT_IN_SESSION", Errno: syscall.EIO},
	{Status: uint32(ErrClientIDBusy), Name: "CLIENTID_BUSY", Errno: syscall.EIO},
	{Status: uint32(ErrSeqFalseRetry), Name: "SEQ_FALSE_RETRY", Errno: syscall.EIO},
	{Status: uint32(ErrBadHighSlot), Name: "BAD_HIGH_SLOT", Errno: syscall.EIO},
	{Status: uint32(ErrDeadSession), Name: "DEADSESSION", Errno: syscall.EIO},
	{Status: uint32(ErrEncrAlgUnsupp), Name: "ENCR_ALG_UNSUPP", Errno: syscall.EIO},
	{Status: uint32(ErrPNFSNoLayout), Name: "PNFS_NO_LAYOUT", Errno: syscall.EIO},
	{Status: uint32(ErrNotOnlyOp), Name: "NOT_ONLY_OP", Errno: syscall.EIO},
	{Status: uint32(ErrWrongCred), Name: "WRONG_CRED", Errno: syscall.EPERM},
	{Status: uint32(ErrWrongType), Name: "WRONG_TYPE", Errno: syscall.EINVAL},
	{Status: uint32(ErrDelegRevoked), Name: "DELEG_REVOKED", Errno: syscall.EIO},
	{Status: uint32(ErrUnionNotSupp), Name: "UNION_NOTSUPP", Errno: syscall.EOPNOTSUPP},
	{Status: uint32(ErrNoXattr), Name: "NOXATTR", Errno: syscall.ENODATA},
	{Status: uint32(ErrXattr2Big), Name: "XATTR2BIG", Errno: syscall.E2BIG},
})

// StatusOf returns the status that reports a backend's errno to a client.
func StatusOf(errno fs.Errno) Status {
	switch errno {
	case syscall.EPROTONOSUPPORT:
		return ErrNotSupp
	case syscall.ENODEV:
		return ErrNXIO
	}
	return Status(statuses.StatusOf(errno))
}

// Errno returns the nearest errno, or EIO for a status that has none.
func (s Status) Errno() fs.Errno { return statuses.Errno(uint32(s)) }

// String returns the status's name in the RFC.
func (s Status) String() string { return statuses.Name("NFS4", uint32(s)) }

func (s Status) Error() string { return s.Errno().Error() + " (" + s.String() + ")" }

// Unwrap returns the status's Errno.
func (s Status) Unwrap() error { return s.Errno() }
