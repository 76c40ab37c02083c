package wire4

import (
	"math/bits"

	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// An Attr is the number of a file attribute.
type Attr uint32

const (
	AttrSupportedAttrs    Attr = 0
	AttrType              Attr = 1
	AttrFHExpireType      Attr = 2
	AttrChange            Attr = 3
	AttrSize              Attr = 4
	AttrLinkSupport       Attr = 5
	AttrSymlinkSupport    Attr = 6
	AttrNamedAttr         Attr = 7
	AttrFSID              Attr = 8
	AttrUniqueHandles     Attr = 9
	AttrLeaseTime         Attr = 10
	AttrReadDirError      Attr = 11
	AttrACL               Attr = 12
	AttrACLSupport        Attr = 13
	AttrCanSetTime        Attr = 15
	AttrCaseInsensitive   Attr = 16
	AttrCasePreserving    Attr = 17
	AttrChownRestricted   Attr = 18
	AttrFileHandle        Attr = 19
	AttrFileID            Attr = 20
	AttrFilesAvail        Attr = 21
	AttrFilesFree         Attr = 22
	AttrFilesTotal        Attr = 23
	AttrHomogeneous       Attr = 26
	AttrMaxFileSize       Attr = 27
	AttrMaxLink           Attr = 28
	AttrMaxName           Attr = 29
	AttrMaxRead           Attr = 30
	AttrMaxWrite          Attr = 31
	AttrMode              Attr = 33
	AttrNoTrunc           Attr = 34
	AttrNumLinks          Attr = 35
	AttrOwner             Attr = 36
	AttrOwnerGroup        Attr = 37
	AttrRawDev            Attr = 41
	AttrSpaceAvail        Attr = 42
	AttrSpaceFree         Attr = 43
	AttrSpaceTotal        Attr = 44
	AttrSpaceUsed         Attr = 45
	AttrTimeAccess        Attr = 47
	AttrTimeAccessSet     Attr = 48
	AttrTimeCreate        Attr = 50
	AttrTimeDelta         Attr = 51
	AttrTimeMetadata      Attr = 52
	AttrTimeModify        Attr = 53
	AttrTimeModifySet     Attr = 54
	AttrMountedOnFileID   Attr = 55
	AttrFSLayoutTypes     Attr = 62
	AttrMDSThreshold      Attr = 68
	AttrSuppAttrExclCreat Attr = 75
	AttrChangeAttrType    Attr = 79
	AttrModeUmask         Attr = 81
	AttrXattrSupport      Attr = 82
	AttrTimeDelegAccess   Attr = 84
	AttrTimeDelegModify   Attr = 85
	AttrOpenArguments     Attr = 86
)

// A Bitmap is a set of attributes. Their values travel in the order of their numbers.
type Bitmap [3]uint32

// AttrUnknown stands, in a decoded Bitmap, for all the attributes that lie past its
// end. No minor version that is spoken here defines it.
const AttrUnknown Attr = 95

// maxBitmapWords bounds the work of decoding.
const maxBitmapWords = 1024

// BitmapOf returns the set of attrs.
func BitmapOf(attrs ...Attr) (b Bitmap) {
	for _, a := range attrs {
		b.Add(a)
	}
	return b
}

// Add puts a in the set.
func (b *Bitmap) Add(a Attr) { b[a/32] |= 1 << (a % 32) }

// Has reports whether a is in the set.
func (b Bitmap) Has(a Attr) bool { return b[a/32]&(1<<(a%32)) != 0 }

// Empty reports whether the set has no member.
func (b Bitmap) Empty() bool { return b[0]|b[1]|b[2] == 0 }

// And returns the intersection.
func (b Bitmap) And(o Bitmap) Bitmap { return Bitmap{b[0] & o[0], b[1] & o[1], b[2] & o[2]} }

// Or returns the union.
func (b Bitmap) Or(o Bitmap) Bitmap { return Bitmap{b[0] | o[0], b[1] | o[1], b[2] | o[2]} }

// Without returns the difference.
func (b Bitmap) Without(o Bitmap) Bitmap { return Bitmap{b[0] &^ o[0], b[1] &^ o[1], b[2] &^ o[2]} }

// All yields the members in order: for a := range b.All.
func (b Bitmap) All(yield func(Attr) bool) {
	for i, word := range b {
		for ; word != 0; word &= word - 1 {
			if !yield(Attr(32*i + bits.TrailingZeros32(word))) {
				return
			}
		}
	}
}

// Encode appends a bitmap4, without its trailing zero words.
func (b Bitmap) Encode(e *xdr.Encoder) {
	n := len(b)
	for n > 0 && b[n-1] == 0 {
		n--
	}
	e.Uint32(uint32(n))
	for _, word := range b[:n] {
		e.Uint32(word)
	}
}

// DecodeBitmap reads a bitmap4.
func DecodeBitmap(d *xdr.Decoder) (b Bitmap) {
	for i := range d.Count(maxBitmapWords) {
		if word := d.Uint32(); i < len(b) {
			b[i] = word
		} else if word != 0 {
			b.Add(AttrUnknown)
		}
	}
	return b
}
