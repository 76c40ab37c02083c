// Package dlopen stands for code that loads rdma-core at run time.
package dlopen

/*
#include <dlfcn.h>

static int count_devices(void) {
	void *library = dlopen("libibverbs.so.1", RTLD_NOW);
	if (!library)
		return -1;
	void *(*list)(int *) = dlsym(library, "ibv_get_device_list");
	int count = -1;
	list(&count);
	return count;
}
*/
import "C"

func countDevices() int { return int(C.count_devices()) }
