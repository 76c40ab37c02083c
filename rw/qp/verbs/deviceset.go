package verbs

// #include "shim.h"
import "C"

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

var errDeviceRemoved = errors.New("the RDMA device was removed")

// A deviceSet follows the devices that librdmacm has open, as they come and go.
type deviceSet struct {
	mu   sync.Mutex
	open map[*C.struct_nv_ibv_context]*device
}

// A hold is a list from rdma_get_devices. Until it is freed, librdmacm closes
// none of the devices in it.
type hold struct {
	list  **C.struct_nv_ibv_context
	users int
}

func (h *hold) drop() {
	if h.users--; h.users == 0 {
		C.nv_rdma_free_devices(h.list)
	}
}

func newDeviceSet() *deviceSet {
	s := &deviceSet{open: map[*C.struct_nv_ibv_context]*device{}}
	go s.watchRemovals(openUevents())
	return s
}

// refresh opens new devices, and moves the present ones to a fresh hold so
// that only removed devices keep an old one.
func (s *deviceSet) refresh() (err error) {
	var n C.int
	fresh := &hold{list: C.nv_rdma_get_devices(&n), users: 1}
	if fresh.list == nil {
		return nil
	}
	defer fresh.drop()
	for _, context := range unsafe.Slice(fresh.list, n) {
		d := s.open[context]
		if d != nil {
			d.hold.drop()
		} else if opened, openErr := openDevice(context); openErr == nil {
			d, s.open[context] = opened, opened
		} else {
			err = openErr
			continue
		}
		d.hold = fresh
		fresh.users++
	}
	return err
}

func (s *deviceSet) describe() []Device {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.refresh() // a device that cannot be opened is not listed
	var all []Device
	for _, d := range s.open {
		if !d.removed() {
			all = append(all, d.describe())
		}
	}
	slices.SortFunc(all, func(a, b Device) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// attach finds the device that librdmacm has chosen for an identifier. It stays
// open until c, if not nil, is detached.
func (s *deviceSet) attach(context *C.struct_nv_ibv_context, c *conn) (*device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open[context] == nil {
		if err := s.refresh(); err != nil && s.open[context] == nil {
			return nil, fmt.Errorf("%w: %w", ErrNoDevice, err)
		}
	}
	d := s.open[context]
	if d == nil || d.gone {
		return nil, errDeviceRemoved
	}
	if c != nil {
		c.device = d
		d.route(c, nil, nil)
	}
	return d, nil
}

func (s *deviceSet) detach(d *device, c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d.mu.Lock()
	delete(d.conns, c)
	d.mu.Unlock()
	s.closeIfUnused(d)
}

func (s *deviceSet) closeIfUnused(d *device) {
	d.mu.Lock()
	unused := len(d.conns) == 0
	d.mu.Unlock()
	if !d.gone || !unused {
		return
	}
	_ = s.refresh() // lets librdmacm notice the removal
	d.letGo()
	delete(s.open, d.context)
	d.hold.drop()
}

// sweep ends the connections of removed devices, and closes those devices.
func (s *deviceSet) sweep() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range s.open {
		if d.gone || !d.removed() {
			continue
		}
		d.gone = true
		d.mu.Lock()
		for c := range d.conns {
			go c.evict()
		}
		d.mu.Unlock()
		s.closeIfUnused(d)
	}
}

// watchRemovals listens to the kernel's device announcements, since a device
// with no connection gets no RDMA event when it is removed. Where a sandbox
// forbids listening, it looks now and then.
func (s *deviceSet) watchRemovals(uevents *os.File) {
	if uevents != nil {
		message := make([]byte, 2048)
		for {
			n, err := uevents.Read(message)
			if lost := errors.Is(err, unix.ENOBUFS); lost || bytes.Contains(message[:n], []byte("infiniband")) {
				s.sweep()
			} else if err != nil {
				break
			}
		}
		uevents.Close()
	}
	for range time.Tick(2 * time.Second) {
		s.sweep()
	}
}

func openUevents() *os.File {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_KOBJECT_UEVENT)
	if err != nil {
		return nil
	}
	const fromKernel = 1
	if unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: fromKernel}) != nil {
		unix.Close(fd)
		return nil
	}
	return os.NewFile(uintptr(fd), "uevents")
}
