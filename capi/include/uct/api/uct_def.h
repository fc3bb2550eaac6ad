// Generated from the sources of rucx by `make header`.

#ifndef UCT_DEF_H_
#define UCT_DEF_H_

#include <ucs/async/async_fwd.h>

typedef struct uct_component *uct_component_h;
typedef struct uct_md *uct_md_h;
typedef struct uct_worker *uct_worker_h;
typedef struct uct_iface *uct_iface_h;

// Fields of `uct_component_attr_t`.
typedef enum uct_component_attr_field {
  UCT_COMPONENT_ATTR_FIELD_NAME = 1,
  UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = 2,
  UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = 4,
  UCT_COMPONENT_ATTR_FIELD_FLAGS = 8,
} uct_component_attr_field;

// Flags of a component. None has any.
typedef enum uct_component_flags {
  UCT_COMPONENT_FLAG_CM = 1,
  UCT_COMPONENT_FLAG_RKEY_PTR = 2,
} uct_component_flags;

// What a device reaches.
typedef enum uct_device_type {
  UCT_DEVICE_TYPE_NET = 0,
  UCT_DEVICE_TYPE_SHM = 1,
  UCT_DEVICE_TYPE_ACC = 2,
  UCT_DEVICE_TYPE_SELF = 3,
  UCT_DEVICE_TYPE_LAST = 4,
} uct_device_type_t;

// Flags of a memory domain. It may have `REG` and `NEED_MEMH`.
typedef enum uct_md_flags {
  UCT_MD_FLAG_ALLOC = 1,
  UCT_MD_FLAG_REG = 2,
  UCT_MD_FLAG_NEED_MEMH = 4,
  UCT_MD_FLAG_NEED_RKEY = 8,
  UCT_MD_FLAG_ADVISE = 16,
  UCT_MD_FLAG_FIXED = 32,
  UCT_MD_FLAG_RKEY_PTR = 64,
  UCT_MD_FLAG_SOCKADDR = 128,
  UCT_MD_FLAG_INVALIDATE = 256,
  UCT_MD_FLAG_EXPORTED_MKEY = 512,
  UCT_MD_FLAG_REG_DMABUF = 1024,
} uct_md_flags;

// Flags of `uct_md_mem_reg`.
typedef enum uct_md_mem_flags {
  UCT_MD_MEM_FLAG_HIDE_ERRORS = 8,
  UCT_MD_MEM_ACCESS_REMOTE_PUT = 32,
  UCT_MD_MEM_ACCESS_REMOTE_GET = 64,
  UCT_MD_MEM_ACCESS_REMOTE_ATOMIC = 128,
  UCT_MD_MEM_ACCESS_LOCAL_READ = 256,
  UCT_MD_MEM_ACCESS_LOCAL_WRITE = 512,
  UCT_MD_MEM_ACCESS_RMA = 864,
  UCT_MD_MEM_ACCESS_ALL = 992,
} uct_md_mem_flags;

// Fields of `uct_iface_params_t`.
typedef enum uct_iface_params_field {
  UCT_IFACE_PARAM_FIELD_CPU_MASK = 1,
  UCT_IFACE_PARAM_FIELD_OPEN_MODE = 2,
  UCT_IFACE_PARAM_FIELD_DEVICE = 4,
  UCT_IFACE_PARAM_FIELD_STATS_ROOT = 16,
  UCT_IFACE_PARAM_FIELD_RX_HEADROOM = 32,
} uct_iface_params_field;

// What an interface is opened on.
typedef enum uct_iface_open_mode {
  UCT_IFACE_OPEN_MODE_DEVICE = 1,
} uct_iface_open_mode;

// The numbers of the bits in `uct_iface_atomic_caps_t`.
typedef enum uct_atomic_op {
  UCT_ATOMIC_OP_ADD = 0,
  UCT_ATOMIC_OP_AND = 1,
  UCT_ATOMIC_OP_OR = 2,
  UCT_ATOMIC_OP_XOR = 3,
  UCT_ATOMIC_OP_SWAP = 4,
  UCT_ATOMIC_OP_CSWAP = 5,
  UCT_ATOMIC_OP_LAST = 6,
} uct_atomic_op_t;

// A word for each `uct_device_type_t`.
extern const char *uct_device_type_names[];

// The size of a component's name, with its terminator.
#define UCT_COMPONENT_NAME_MAX 16

// That of a memory domain's.
#define UCT_MD_NAME_MAX 16

// That of a transport's.
#define UCT_TL_NAME_MAX 10

// That of a device's.
#define UCT_DEVICE_NAME_MAX 32

// Settings for an interface.
typedef struct uct_iface_config uct_iface_config_t;

// Settings for a memory domain.
typedef struct uct_md_config uct_md_config_t;

// A memory domain that can be opened.
typedef struct uct_md_resource_desc {
  char md_name[UCT_MD_NAME_MAX];
} uct_md_resource_desc_t;

// Facts about a component. The caller gives the room for `md_resources`.
typedef struct uct_component_attr {
  uint64_t field_mask;
  char name[UCT_COMPONENT_NAME_MAX];
  unsigned int md_resource_count;
  struct uct_md_resource_desc *md_resources;
  uint64_t flags;
} uct_component_attr_t;

// A device's number in the host.
typedef uint8_t ucs_sys_device_t;

// A transport on a device.
typedef struct uct_tl_resource_desc {
  char tl_name[UCT_TL_NAME_MAX];
  char dev_name[UCT_DEVICE_NAME_MAX];
  uct_device_type_t dev_type;
  ucs_sys_device_t sys_device;
} uct_tl_resource_desc_t;

// What a memory domain can do. Each set of types has a bit for each `ucs_memory_type_t`.
typedef struct uct_md_caps {
  uint64_t max_alloc;
  size_t max_reg;
  uint64_t flags;
  uint64_t reg_mem_types;
  uint64_t detect_mem_types;
  uint64_t alloc_mem_types;
  uint64_t access_mem_types;
} uct_md_caps_t;

// `c + m * x`.
typedef struct ucs_linear_func {
  double c;
  double m;
} ucs_linear_func_t;

// Facts about a memory domain. `reg_cost` gives seconds from bytes.
typedef struct uct_md_attr {
  struct uct_md_caps cap;
  struct ucs_linear_func reg_cost;
  char component_name[UCT_COMPONENT_NAME_MAX];
  size_t rkey_packed_size;
  ucs_cpu_set_t local_cpus;
} uct_md_attr_t;

// A registration.
typedef void *uct_mem_h;

// The names of a `uct_tl_resource_desc_t`.
typedef struct uct_iface_device {
  const char *tl_name;
  const char *dev_name;
} uct_iface_device_t;

// What an interface is opened on.
typedef union uct_iface_mode_t {
  struct uct_iface_device device;
  uint64_t reserved[5];
} uct_iface_mode_t;

// What an interface is made from. UCX's goes on with the callbacks of the data path.
typedef struct uct_iface_params {
  uint64_t field_mask;
  ucs_cpu_set_t cpu_mask;
  uint64_t open_mode;
  union uct_iface_mode_t mode;
  void *stats_root;
  size_t rx_headroom;
} uct_iface_params_t;

// The limits of puts or of gets, in bytes.
typedef struct uct_iface_rma_caps {
  size_t max_short;
  size_t max_bcopy;
  size_t min_zcopy;
  size_t max_zcopy;
  size_t opt_zcopy_align;
  size_t align_mtu;
  size_t max_iov;
} uct_iface_rma_caps_t;

// The limits of active messages, in bytes.
typedef struct uct_iface_am_caps {
  size_t max_short;
  size_t max_bcopy;
  size_t min_zcopy;
  size_t max_zcopy;
  size_t opt_zcopy_align;
  size_t align_mtu;
  size_t max_hdr;
  size_t max_iov;
} uct_iface_am_caps_t;

// The limits of receives that a device matches.
typedef struct uct_iface_tag_recv_caps {
  size_t min_recv;
  size_t max_zcopy;
  size_t max_iov;
  size_t max_outstanding;
} uct_iface_tag_recv_caps_t;

// Those of eager sends to them.
typedef struct uct_iface_tag_eager_caps {
  size_t max_short;
  size_t max_bcopy;
  size_t max_zcopy;
  size_t max_iov;
} uct_iface_tag_eager_caps_t;

// Those of rendezvous with them.
typedef struct uct_iface_tag_rndv_caps {
  size_t max_zcopy;
  size_t max_hdr;
  size_t max_iov;
} uct_iface_tag_rndv_caps_t;

// All are zero, because no transport of rucx matches tags.
typedef struct uct_iface_tag_caps {
  struct uct_iface_tag_recv_caps recv;
  struct uct_iface_tag_eager_caps eager;
  struct uct_iface_tag_rndv_caps rndv;
} uct_iface_tag_caps_t;

// The atomics that can be called, without a result and with one.
typedef struct uct_iface_atomic_caps {
  uint64_t op_flags;
  uint64_t fop_flags;
} uct_iface_atomic_caps_t;

// The limits are the transport's own. No flag of an operation is set, since none can be called.
typedef struct uct_iface_caps {
  struct uct_iface_rma_caps put;
  struct uct_iface_rma_caps get;
  struct uct_iface_am_caps am;
  struct uct_iface_tag_caps tag;
  struct uct_iface_atomic_caps atomic32;
  struct uct_iface_atomic_caps atomic64;
  uint64_t flags;
  uint64_t event_flags;
} uct_iface_caps_t;

// Bytes a second: for each process, and for all of a host's together.
typedef struct uct_ppn_bandwidth {
  double dedicated;
  double shared;
} uct_ppn_bandwidth_t;

// Facts about an interface. Times are in seconds, and nominal.
typedef struct uct_iface_attr {
  struct uct_iface_caps cap;
  size_t device_addr_len;
  size_t iface_addr_len;
  size_t ep_addr_len;
  size_t max_conn_priv;
  struct sockaddr_storage listen_sockaddr;
  double overhead;
  struct uct_ppn_bandwidth bandwidth;
  struct ucs_linear_func latency;
  uint8_t priority;
  size_t max_num_eps;
  unsigned int dev_num_paths;
  ucs_sys_device_t ctl_device;
} uct_iface_attr_t;

// The number that every device has, since rucx numbers none.
#define UCS_SYS_DEVICE_ID_UNKNOWN 255

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Lists the transports that are built in, whether or not this host has a device for them.
ucs_status_t uct_query_components(uct_component_h **components_p, unsigned int *num_components_p);

// Frees that list. Its handles stay valid.
void uct_release_component_list(uct_component_h *components);

// Tells facts about a component. Each has one memory domain, of its own name.
ucs_status_t uct_component_query(uct_component_h component, struct uct_component_attr *attr);

// Reads the settings for a memory domain, as `ucp_config_read` does.
ucs_status_t uct_md_config_read(uct_component_h component, const char *env_prefix, const char *filename, struct uct_md_config **config_p);

// Reads those for an interface.
ucs_status_t uct_md_iface_config_read(uct_md_h md, const char *tl_name, const char *env_prefix, const char *filename, struct uct_iface_config **config_p);

// Frees either. What was opened with them keeps its own copy.
void uct_config_release(void *config);

// Opens a component's memory domain, which finds its devices. As in UCX, `UCX_TLS` and the lists
// of devices apply only to UCP.
ucs_status_t uct_md_open(uct_component_h component, const char *md_name, const struct uct_md_config *config, uct_md_h *md_p);

// Closes it.
void uct_md_close(uct_md_h md);

// Lists its usable devices. `UCX_LOG_LEVEL=info` shows why any other is left out.
ucs_status_t uct_md_query_tl_resources(uct_md_h md, struct uct_tl_resource_desc **resources_p, unsigned int *num_resources_p);

// Frees that list.
void uct_release_tl_resource_list(struct uct_tl_resource_desc *resources);

// Tells facts about a memory domain. The cost is that of registering with all of its devices.
ucs_status_t uct_md_query(uct_md_h md, struct uct_md_attr *md_attr);

// Registers host memory with each of its devices, which shows whether they can and at what cost.
// No call gives a peer the key.
ucs_status_t uct_md_mem_reg(uct_md_h md, void *address, size_t length, unsigned int flags, uct_mem_h *memh_p);

// Ends a registration.
ucs_status_t uct_md_mem_dereg(uct_md_h _md, uct_mem_h memh);

// Makes a worker. It never has anything to do, so any thread may use it.
ucs_status_t uct_worker_create(ucs_async_context_t *_async, ucs_thread_mode_t _thread_mode, uct_worker_h *worker_p);

// Frees it.
void uct_worker_destroy(uct_worker_h worker);

// Opens an interface on a device, for `uct_iface_query`.
ucs_status_t uct_iface_open(uct_md_h md, uct_worker_h _worker, const struct uct_iface_params *params, const struct uct_iface_config *config, uct_iface_h *iface_p);

// Frees it.
void uct_iface_close(uct_iface_h iface);

// Tells an interface's limits, and the costs by which UCP ranks it.
ucs_status_t uct_iface_query(uct_iface_h iface, struct uct_iface_attr *iface_attr);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* UCT_DEF_H_ */

#include <uct/api/uct.h>
