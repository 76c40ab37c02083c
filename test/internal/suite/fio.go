package suite

import "fmt"

var fioCases = []testCase{
	fio("direct 4 KiB", 1<<20, "--direct=1 --ioengine=libaio --iodepth=64 --rw=randwrite --bs=4k"),
	fio("direct 1 MiB", 16<<20, "--direct=1 --ioengine=libaio --iodepth=16 --rw=write --bs=1m"),
	fio("direct odd sizes", 2<<20, "--direct=1 --ioengine=libaio --iodepth=8 --rw=write --bsrange=513-140001 --bs_unaligned"),
	fio("buffered 1 MiB", 8<<20, "--rw=write --bs=1m --end_fsync=1"),
	fio("buffered odd sizes", 2<<20, "--rw=randwrite --bs=12347 --end_fsync=1"),
	fio("four writers", 1<<20, "--direct=1 --rw=randwrite --bs=64k --numjobs=4"),
}

// fio writes a file of about that size, reads it back and checks each block.
func fio(name string, size int64, job string) testCase {
	return testCase{"fio " + name, func(c *trial) {
		before := c.mount.Stats(c).count(c, bytesFromServer)
		c.client(fmt.Sprintf("fio --name=f --thread --size=%d --fallocate=none --verify=crc32c --verify_fatal=1 --verify_state_save=0 %s", size, job))
		if read := c.mount.Stats(c).count(c, bytesFromServer) - before; read < size*9/10 {
			c.Errorf("fio verified its own cache: it read %d of %d bytes from the server", read, size)
		}
		c.same(c.client("cksum f.*"), c.store("cksum f.*"))
		c.client("rm f.*")
	}}
}
