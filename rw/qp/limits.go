package qp

// Limits is what a device can do. Users size everything from it.
type Limits struct {
	MaxDepth         int // requests on each queue
	MaxFragments     int // spans in a Send or Write
	MaxReadFragments int // spans in a Read
	MaxInline        int // bytes in an inline request
	// IRD and ORD are the Reads that may be under way from and to the peer.
	// Reads beyond the agreed ORD wait on the send queue.
	IRD, ORD int

	// SendInvalidate says that OpSendInvalidate can be posted.
	SendInvalidate bool
	// Invalidate says that this side's regions can be invalidated.
	Invalidate bool

	// Pinned says that all memory in work requests must be registered, and that
	// registering pins it. Otherwise only memory that the peer names needs a
	// region, and making one is cheap enough to do for each call.
	Pinned bool
	// PinLimit is how many bytes the process may pin in all; 0 means no limit.
	PinLimit int64
}
