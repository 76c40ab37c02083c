package requester

import (
	"encoding/binary"
	"fmt"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/probe/finding"
)

// A Message is the content of one Send.
type Message struct {
	Bytes  []byte
	Header chunks.Header
	// Inline follows the header.
	Inline []byte
	// Err is why the header cannot be parsed.
	Err error

	Invalidated    bool
	InvalidatedKey uint32
}

func newMessage(b []byte) *Message {
	m := &Message{Bytes: b}
	m.Inline, m.Err = m.Header.Parse(b)
	return m
}

// Describe shows a message that is to be sent, as Message.String would.
func Describe(b []byte) string { return newMessage(b).String() }

// Refusal returns the code of an RDMA_ERROR, or 0.
func (m *Message) Refusal() chunks.ErrorCode {
	if m.Err != nil || m.Header.Type != chunks.Error {
		return 0
	}
	return m.Header.Code
}

// Versions returns the range in an ERR_VERS, or zeros if that is cut short.
func (m *Message) Versions() (low, high uint32) {
	const lowAt, highAt, end = 20, 24, 28
	if len(m.Bytes) < end {
		return 0, 0
	}
	return binary.BigEndian.Uint32(m.Bytes[lowAt:]), binary.BigEndian.Uint32(m.Bytes[highAt:])
}

// Kind names the type of the message, or its error.
func (m *Message) Kind() string {
	switch h := &m.Header; {
	case m.Err != nil:
		return "a malformed header"
	case h.Type == chunks.Msg:
		return "RDMA_MSG"
	case h.Type == chunks.NoMsg:
		return "RDMA_NOMSG"
	case h.Type == chunks.Done:
		return "RDMA_DONE"
	case h.Code == chunks.ErrVers:
		return "ERR_VERS"
	}
	return "ERR_CHUNK"
}

// String has the header on one line, and the first bytes on a second.
func (m *Message) String() string {
	const shownBytes, shownLists = 96, 300
	h := &m.Header
	text := fmt.Sprintf("%d bytes: %s", len(m.Bytes), m.Kind())
	if m.Err == nil {
		lists := h.String()
		if len(lists) > shownLists {
			lists = lists[:shownLists] + "..."
		}
		text += fmt.Sprintf(", XID %#x, credits %d, chunks %s", h.XID, h.Credits, lists)
	}
	if m.Invalidated {
		text += fmt.Sprintf(", invalidating %#x", m.InvalidatedKey)
	}
	return text + "\n" + finding.Hex(m.Bytes, shownBytes)
}
