package fault

// operations has the operations of NFSv4 by number (RFC 8881 section 18, RFC 7862
// section 15, RFC 8276 section 8.4), with the shape of their arguments:
//
//	w  a word           o  counted bytes       s  a stateid or a session ID
//	h  two words        b  counted words       S  counted stateids
//
// Any other letter is one of the unions. A full stop ends the search: either the
// server runs nothing after that operation, or clients send it last.
var operations = map[uint32]struct{ name, arguments string }{
	3: {"ACCESS", "w"}, 4: {"CLOSE", "ws"}, 5: {"COMMIT", "hw"}, 6: {"CREATE", "Tobo"},
	7: {"DELEGPURGE", "."}, 8: {"DELEGRETURN", "s"}, 9: {"GETATTR", "b"}, 10: {"GETFH", ""},
	11: {"LINK", "o"}, 12: {"LOCK", "wwhhL"}, 13: {"LOCKT", "whhho"}, 14: {"LOCKU", "wwshh"},
	15: {"LOOKUP", "o"}, 16: {"LOOKUPP", ""}, 17: {"NVERIFY", "bo"}, 18: {"OPEN", "wwwhoOC"},
	19: {"OPENATTR", "."}, 20: {"OPEN_CONFIRM", "."}, 21: {"OPEN_DOWNGRADE", "swww"}, 22: {"PUTFH", "o"},
	23: {"PUTPUBFH", ""}, 24: {"PUTROOTFH", ""}, 25: {"READ", "shw"}, 26: {"READDIR", "hhwwb"},
	27: {"READLINK", ""}, 28: {"REMOVE", "o"}, 29: {"RENAME", "oo"}, 30: {"RENEW", "."},
	31: {"RESTOREFH", ""}, 32: {"SAVEFH", ""}, 33: {"SECINFO", "o"}, 34: {"SETATTR", "sbo"},
	35: {"SETCLIENTID", "."}, 36: {"SETCLIENTID_CONFIRM", "."}, 37: {"VERIFY", "bo"}, 38: {"WRITE", "shwo"},
	39: {"RELEASE_LOCKOWNER", "."}, 40: {"BACKCHANNEL_CTL", "."}, 41: {"BIND_CONN_TO_SESSION", "."}, 42: {"EXCHANGE_ID", "."},
	43: {"CREATE_SESSION", "."}, 44: {"DESTROY_SESSION", "s"}, 45: {"FREE_STATEID", "s"}, 46: {"GET_DIR_DELEGATION", "."},
	47: {"GETDEVICEINFO", "."}, 48: {"GETDEVICELIST", "."}, 49: {"LAYOUTCOMMIT", "."}, 50: {"LAYOUTGET", "."},
	51: {"LAYOUTRETURN", "."}, 52: {"SECINFO_NO_NAME", "w"}, 53: {"SEQUENCE", "swwww"}, 54: {"SET_SSV", "."},
	55: {"TEST_STATEID", "S"}, 56: {"WANT_DELEGATION", "."}, 57: {"DESTROY_CLIENTID", "h"}, 58: {"RECLAIM_COMPLETE", "w"},
	59: {"ALLOCATE", "shh"}, 60: {"COPY", "sshhhwwN"}, 61: {"COPY_NOTIFY", "."}, 62: {"DEALLOCATE", "shh"},
	63: {"IO_ADVISE", "."}, 64: {"LAYOUTERROR", "."}, 65: {"LAYOUTSTATS", "."}, 66: {"OFFLOAD_CANCEL", "."},
	67: {"OFFLOAD_STATUS", "."}, 68: {"READ_PLUS", "."}, 69: {"SEEK", "shw"}, 70: {"WRITE_SAME", "."},
	71: {"CLONE", "sshhh"}, 72: {"GETXATTR", "o"}, 73: {"SETXATTR", "woo"}, 74: {"LISTXATTRS", "hw"},
	75: {"REMOVEXATTR", "o"},
}

// unions has the shape that follows each value of a discriminant.
var unions = map[rune]struct {
	arms      map[uint32]string
	otherwise string
}{
	'T': {map[uint32]string{3: "ww", 4: "ww", 5: "o"}, ""},                       // createtype4
	'L': {map[uint32]string{0: "sw", 1: "wswho"}, "."},                           // locker4
	'O': {map[uint32]string{1: "H"}, ""},                                         // openflag4
	'H': {map[uint32]string{0: "bo", 1: "bo", 2: "h", 3: "hbo"}, "."},            // createhow4
	'C': {map[uint32]string{0: "o", 1: "w", 2: "so", 3: "o", 4: "", 5: "s"}, ""}, // open_claim4
	'N': {map[uint32]string{0: ""}, "."},                                         // COPY's other servers
}
