package suite

import "fmt"

var dataCases = []testCase{
	// The sizes lie around the inline limits of 1 and 4 KiB, with and without headers, and need every length of XDR pad.
	{"writes around the inline limit", func(c *trial) {
		sent := c.client(python(`
import hashlib
for size in 1, 2, 3, 4, 5, 880, 881, 1023, 1024, 1025, 3800, 3801, 3949, 4095, 4096, 4097, 8193, 65537, 1048576, 1048577:
    name, data = "%07d" % size, os.urandom(size)
    file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    assert os.write(file, data) == size
    os.close(file)
    print(hashlib.md5(data).hexdigest(), "", name)`))
		c.same(c.store("md5sum *"), sent)
	}},
	{"reads of odd sizes", func(c *trial) {
		stored := c.store(`for size in 1 1022 3801 4097 65539 1048573 2097154; do random $size >$size; done; md5sum *`)
		c.same(c.client(python(`
import hashlib
for name in sorted(os.listdir()):
    file, data = os.open(name, os.O_RDONLY | os.O_DIRECT), b""
    exact = os.pread(file, int(name), 0)
    while more := os.read(file, 1 << 20):
        data += more
    assert data == exact, name
    print(hashlib.md5(data).hexdigest(), "", name)`)), stored)
		c.same(c.client("md5sum *"), stored)
	}},
	{"reads at and past the end", func(c *trial) {
		c.same(c.client(python(`
file = os.open("f", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
os.write(file, bytes(4096))
print(*(len(os.pread(file, 4096, offset)) for offset in (0, 4095, 4096, 36864, 1 << 40)))`)), "4096 1 0 0 0")
	}},
	{"offsets past 2 and 4 GiB", func(c *trial) {
		const each = "for offset in 2147483646 4294967294 1099511627776; do %s; done"
		write := fmt.Sprintf(each, "printf %s $offset | dd of=f seek=$offset oflag=seek_bytes conv=notrunc,fsync status=none")
		read := fmt.Sprintf(each, "dd if=f skip=$offset iflag=skip_bytes bs=13 count=1 status=none | tr -d '\\0'; echo") + "; stat -c %s f"
		const want = "2147483646\n4294967294\n1099511627776\n1099511627789"
		c.client(write)
		c.same(c.store(read), want)
		c.same(c.client("forget; "+read+"; rm f"), want)
	}},
	{"truncation and holes", func(c *trial) {
		const steps = `printf abcdefgh >f; truncate -s 3 f; truncate -s 70000 f; printf end >>f`
		want := c.client(`{ printf abc; head -c 69997 /dev/zero; printf end; } | md5sum`)
		c.same(c.client(steps+"; forget; md5sum <f"), want)
		c.same(c.store("md5sum <f"), want)
	}},
	{"a change on the server shows on reopening", func(c *trial) {
		c.store("echo old >f")
		c.same(c.client("cat f"), "old")
		// The size stays, so only the times can tell, and a filesystem's clock moves in steps of up to 10 ms.
		c.store("sleep 0.1; echo new >f")
		c.same(c.client("cat f"), "new")
	}},
	{"long symlink targets", func(c *trial) {
		const sizes = "1 1021 1023 3801 4001 4095"
		made := c.client(`for size in ` + sizes + `; do printf -v target %0${size}d $size; ln -s $target $size; echo $target; done`)
		c.same(c.client("forget; readlink "+sizes), made)
		c.same(c.store("readlink "+sizes), made)
	}},
}
