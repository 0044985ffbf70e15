/* Preloaded, this stands in for Linux's i915 driver, so that Mesa's Vulkan driver for Intel starts and
 * compiles. It runs nothing. PCI_ID picks the GPU, and VRAM=1 makes it a card with memory of its own. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <xf86drm.h>
#include <i915_drm.h>
#define NODE \
  "i915-node" /* An empty file in the working folder. The driver keeps 19 characters of its name. */
static int ours(int fd) {
  struct stat a, b;
  return fd >= 0 && !fstat(fd, &a) && !stat(NODE, &b) && a.st_ino == b.st_ino && a.st_dev == b.st_dev;
}
static int id(void) { return strtol(getenv("PCI_ID"), 0, 0); }
static drmDevicePtr dev(void) {
  static drmDevice d;
  static drmPciBusInfo b = {0, 0, 2, 0};
  static drmPciDeviceInfo p;
  static char* n[] = {NODE, NODE, NODE};
  p.vendor_id = 0x8086;
  p.device_id = id();
  p.revision_id = 8;
  d.nodes = n;
  d.available_nodes = 1 << DRM_NODE_RENDER;
  d.bustype = DRM_BUS_PCI;
  d.businfo.pci = &b;
  d.deviceinfo.pci = &p;
  return &d;
}
int drmGetDevices2(uint32_t f, drmDevicePtr d[], int n) {
  if (d) d[0] = dev();
  return 1;
}
int drmGetDevice2(int fd, uint32_t f, drmDevicePtr* d) {
  *d = dev();
  return 0;
}
void drmFreeDevice(drmDevicePtr* d) {}
void drmFreeDevices(drmDevicePtr d[], int n) {}
void drmFreeVersion(drmVersionPtr v) {}
drmVersionPtr drmGetVersion(int fd) {
  static drmVersion v = {1, 6, 0, 4, "i915", 0, "", 0, ""};
  return &v;
}
void* mmap64(void* a, size_t n, int p, int f, int fd, off64_t o) {
  void* (*real)(void*, size_t, int, int, int, off64_t) = dlsym(RTLD_NEXT, "mmap64");
  return ours(fd) ? real(a, n, p, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (f & MAP_FIXED), -1, 0)
                  : real(a, n, p, f, fd, o);
}
static void query(struct drm_i915_query_item* q) {
  char out[1024] = {0};
  int n = -EINVAL;
  if (q->query_id == DRM_I915_QUERY_TOPOLOGY_INFO || q->query_id == DRM_I915_QUERY_GEOMETRY_SUBSLICES) {
    struct drm_i915_query_topology_info* t = (void*)out;
    int ss = getenv("VRAM") ? 32 : 6;
    t->max_slices = 1;
    t->max_subslices = ss;
    t->max_eus_per_subslice = 16;
    t->subslice_offset = 1;
    t->subslice_stride = (ss + 7) / 8;
    t->eu_offset = 1 + t->subslice_stride;
    t->eu_stride = 2;
    t->data[0] = 1;
    for (int i = 0; i < ss; i++) t->data[1 + i / 8] |= 1 << i % 8;
    memset(t->data + t->eu_offset, 255, 2 * ss);
    n = sizeof *t + t->eu_offset + 2 * ss;
  }
  if (q->query_id == DRM_I915_QUERY_ENGINE_INFO) {
    struct drm_i915_query_engine_info* e = (void*)out;
    e->num_engines = 1;
    n = sizeof *e + sizeof e->engines[0];
  }
  if (q->query_id == DRM_I915_QUERY_MEMORY_REGIONS) {
    struct drm_i915_query_memory_regions* m = (void*)out;
    m->num_regions = getenv("VRAM") ? 2 : 1;
    for (int i = 0; i < 2; i++) {
      m->regions[i].region.memory_class = i;
      m->regions[i].probed_size = m->regions[i].unallocated_size = 16ull << 30;
      m->regions[i].probed_cpu_visible_size = m->regions[i].unallocated_cpu_visible_size =
          i ? 256 << 20 : 16ull << 30;
    }
    n = sizeof *m + m->num_regions * sizeof m->regions[0];
  }
  if (n > 0 && q->length) memcpy((void*)q->data_ptr, out, n);
  q->length = n;
}
int ioctl(int fd, unsigned long r, ...) {
  va_list v;
  va_start(v, r);
  void* a = va_arg(v, void*);
  static unsigned next;
  if (!ours(fd)) return ((int (*)(int, unsigned long, void*))dlsym(RTLD_NEXT, "ioctl"))(fd, r, a);
  unsigned h = __atomic_add_fetch(&next, 1, 0);
  switch ((unsigned)r) {
    case DRM_IOCTL_I915_GETPARAM: {
      drm_i915_getparam_t* g = a;
      *g->value = g->param == I915_PARAM_CHIPSET_ID               ? id()
                  : g->param == I915_PARAM_CS_TIMESTAMP_FREQUENCY ? 19200000
                  : g->param == I915_PARAM_MMAP_GTT_VERSION       ? 4
                  : g->param == I915_PARAM_REVISION               ? 8
                  : g->param == I915_PARAM_PERF_REVISION          ? 0
                                                                  : 1;
      break;
    }
    case DRM_IOCTL_I915_QUERY: {
      struct drm_i915_query* q = a;
      for (unsigned i = 0; i < q->num_items; i++) query((struct drm_i915_query_item*)q->items_ptr + i);
      break;
    }
    case DRM_IOCTL_I915_GEM_CONTEXT_GETPARAM:
      ((struct drm_i915_gem_context_param*)a)->value = 1ull << 48;
      break;
    case DRM_IOCTL_I915_GEM_GET_APERTURE:
      ((struct drm_i915_gem_get_aperture*)a)->aper_size = 1ull << 32;
      break;
    case DRM_IOCTL_I915_GEM_CREATE:
    case DRM_IOCTL_I915_GEM_CREATE_EXT:
      ((struct drm_i915_gem_create*)a)->handle = h;
      break;
    case DRM_IOCTL_I915_GEM_USERPTR:
      ((struct drm_i915_gem_userptr*)a)->handle = h;
      break;
    case DRM_IOCTL_I915_GEM_VM_CREATE:
      ((struct drm_i915_gem_vm_control*)a)->vm_id = h;
      break;
    case DRM_IOCTL_I915_GEM_CONTEXT_CREATE:
    case DRM_IOCTL_I915_GEM_CONTEXT_CREATE_EXT:
    case DRM_IOCTL_SYNCOBJ_CREATE:
      *(unsigned*)a = h;
      break;
    case DRM_IOCTL_GET_CAP:
      ((struct drm_get_cap*)a)->value = 1;
      break;
  }
  return 0;
}
