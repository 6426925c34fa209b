/* A fake CUDA driver, attribute lists two GPUs and can run nothing on them. */
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int length, int device) { strncpy(name, device ? "V100" : "H100", length); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0x11 * (device + 1), 16); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)16 << 30; return 0; }
/* Attribute 75 is the major compute capability: 9 for the H100, and 7 for the V100. */
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 75 ? 9 - 2 * device : 0; return 0; }
