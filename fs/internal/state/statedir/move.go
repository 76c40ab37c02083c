package statedir

import (
	"errors"
	"math"
	"os"
)

// ClientsFolder has the records of NFSv4 clients, and NSMRecord is that of the NFSv3 clients.
const ClientsFolder, NSMRecord = "clients", "nsm"

// CopyRecords copies all that lets clients reclaim their state.
func CopyRecords(to, from Store) error {
	clients, err := from.Sub(ClientsFolder).Names()
	if err != nil {
		return err
	}
	if err := copyEach(to.Sub(ClientsFolder), from.Sub(ClientsFolder), clients...); err != nil {
		return err
	}
	return copyEach(to, from, NSMRecord, leaseFile)
}

func copyEach(to, from Store, names ...string) error {
	for _, name := range names {
		text, err := from.Read(name, math.MaxInt64)
		if err == nil {
			err = to.Write(name, text)
		}
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return nil
}

// RemoveRecords takes away every client's right to reclaim.
func RemoveRecords(from Store) error {
	clients, err := from.Sub(ClientsFolder).Names()
	return errors.Join(err, from.Sub(ClientsFolder).Remove(clients...), from.Remove(NSMRecord))
}
