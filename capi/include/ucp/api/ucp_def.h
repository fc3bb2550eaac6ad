// Generated from the sources of rucx by `make header`.

#ifndef UCP_DEF_H_
#define UCP_DEF_H_

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/types.h>

typedef struct ucp_context *ucp_context_h;
typedef struct ucp_worker *ucp_worker_h;
typedef struct ucp_ep *ucp_ep_h;
typedef struct ucp_listener *ucp_listener_h;
typedef struct ucp_conn_request *ucp_conn_request_h;
typedef struct ucp_mem *ucp_mem_h;
typedef struct ucp_rkey *ucp_rkey_h;
typedef struct ucp_recv_desc *ucp_tag_message_h;

// The outcome of a call or an operation.
typedef enum ucs_status {
  UCS_OK = 0,
  UCS_INPROGRESS = 1,
  UCS_ERR_NO_MESSAGE = -1,
  UCS_ERR_NO_RESOURCE = -2,
  UCS_ERR_IO_ERROR = -3,
  UCS_ERR_NO_MEMORY = -4,
  UCS_ERR_INVALID_PARAM = -5,
  UCS_ERR_UNREACHABLE = -6,
  UCS_ERR_INVALID_ADDR = -7,
  UCS_ERR_NOT_IMPLEMENTED = -8,
  UCS_ERR_MESSAGE_TRUNCATED = -9,
  UCS_ERR_NO_PROGRESS = -10,
  UCS_ERR_BUFFER_TOO_SMALL = -11,
  UCS_ERR_NO_ELEM = -12,
  UCS_ERR_SOME_CONNECTS_FAILED = -13,
  UCS_ERR_NO_DEVICE = -14,
  UCS_ERR_BUSY = -15,
  UCS_ERR_CANCELED = -16,
  UCS_ERR_SHMEM_SEGMENT = -17,
  UCS_ERR_ALREADY_EXISTS = -18,
  UCS_ERR_OUT_OF_RANGE = -19,
  UCS_ERR_TIMED_OUT = -20,
  UCS_ERR_EXCEEDS_LIMIT = -21,
  UCS_ERR_UNSUPPORTED = -22,
  UCS_ERR_REJECTED = -23,
  UCS_ERR_NOT_CONNECTED = -24,
  UCS_ERR_CONNECTION_RESET = -25,
  UCS_ERR_FIRST_LINK_FAILURE = -40,
  UCS_ERR_LAST_LINK_FAILURE = -59,
  UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
  UCS_ERR_ENDPOINT_TIMEOUT = -80,
  UCS_ERR_LAST_ENDPOINT_FAILURE = -89,
  UCS_ERR_LAST = -100,
} __attribute__((packed)) ucs_status_t;

// Which threads may use a worker.
typedef enum ucs_thread_mode {
  UCS_THREAD_MODE_SINGLE = 0,
  UCS_THREAD_MODE_SERIALIZED = 1,
  UCS_THREAD_MODE_MULTI = 2,
  UCS_THREAD_MODE_LAST = 3,
} ucs_thread_mode_t;

// Kinds of memory. The host's and CUDA's are supported.
typedef enum ucs_memory_type {
  UCS_MEMORY_TYPE_HOST = 0,
  UCS_MEMORY_TYPE_CUDA = 1,
  UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
  UCS_MEMORY_TYPE_ROCM = 3,
  UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
  UCS_MEMORY_TYPE_RDMA = 5,
  UCS_MEMORY_TYPE_ZE_HOST = 6,
  UCS_MEMORY_TYPE_ZE_DEVICE = 7,
  UCS_MEMORY_TYPE_ZE_MANAGED = 8,
  UCS_MEMORY_TYPE_GAUDI = 9,
  UCS_MEMORY_TYPE_LAST = 10,
  UCS_MEMORY_TYPE_UNKNOWN = 10,
} ucs_memory_type_t;

// What `ucp_config_print` prints.
typedef enum ucs_config_print_flags {
  UCS_CONFIG_PRINT_CONFIG = 1,
  UCS_CONFIG_PRINT_HEADER = 2,
  UCS_CONFIG_PRINT_DOC = 4,
  UCS_CONFIG_PRINT_HIDDEN = 8,
  UCS_CONFIG_PRINT_COMMENT_DEFAULT = 16,
} ucs_config_print_flags_t;

// Fields of `ucp_params_t`.
typedef enum ucp_params_field {
  UCP_PARAM_FIELD_FEATURES = 1,
  UCP_PARAM_FIELD_REQUEST_SIZE = 2,
  UCP_PARAM_FIELD_REQUEST_INIT = 4,
  UCP_PARAM_FIELD_REQUEST_CLEANUP = 8,
  UCP_PARAM_FIELD_TAG_SENDER_MASK = 16,
  UCP_PARAM_FIELD_MT_WORKERS_SHARED = 32,
  UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 64,
  UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 128,
  UCP_PARAM_FIELD_NAME = 256,
  UCP_PARAM_FIELD_NODE_LOCAL_ID = 512,
} ucp_params_field;

// What a context is wanted for. Any may be asked for, and only the calls of the last two can be refused.
typedef enum ucp_feature {
  UCP_FEATURE_TAG = 1,
  UCP_FEATURE_RMA = 2,
  UCP_FEATURE_AMO32 = 4,
  UCP_FEATURE_AMO64 = 8,
  UCP_FEATURE_WAKEUP = 16,
  UCP_FEATURE_STREAM = 32,
  UCP_FEATURE_AM = 64,
  UCP_FEATURE_EXPORTED_MEMH = 128,
  UCP_FEATURE_DEVICE = 256,
} ucp_feature;

// Fields of `ucp_lib_attr_t`.
typedef enum ucp_lib_attr_field {
  UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1,
} ucp_lib_attr_field;

// Fields of `ucp_context_attr_t`.
typedef enum ucp_context_attr_field {
  UCP_ATTR_FIELD_REQUEST_SIZE = 1,
  UCP_ATTR_FIELD_THREAD_MODE = 2,
  UCP_ATTR_FIELD_MEMORY_TYPES = 4,
  UCP_ATTR_FIELD_NAME = 8,
  UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 16,
} ucp_context_attr_field;

// Fields of `ucp_worker_params_t`.
typedef enum ucp_worker_params_field {
  UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1,
  UCP_WORKER_PARAM_FIELD_CPU_MASK = 2,
  UCP_WORKER_PARAM_FIELD_EVENTS = 4,
  UCP_WORKER_PARAM_FIELD_USER_DATA = 8,
  UCP_WORKER_PARAM_FIELD_EVENT_FD = 16,
  UCP_WORKER_PARAM_FIELD_FLAGS = 32,
  UCP_WORKER_PARAM_FIELD_NAME = 64,
  UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 128,
  UCP_WORKER_PARAM_FIELD_CLIENT_ID = 256,
} ucp_worker_params_field;

// Flags of a worker.
typedef enum ucp_worker_flags {
  UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1,
} ucp_worker_flags_t;

// Fields of `ucp_worker_attr_t`.
typedef enum ucp_worker_attr_field {
  UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1,
  UCP_WORKER_ATTR_FIELD_ADDRESS = 2,
  UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 4,
  UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 8,
  UCP_WORKER_ATTR_FIELD_NAME = 16,
  UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 32,
} ucp_worker_attr_field;

// What a worker's address holds.
typedef enum ucp_worker_address_flags {
  UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1,
} ucp_worker_address_flags_t;

// Fields of `ucp_worker_address_attr_t`.
typedef enum ucp_worker_address_attr_field {
  UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1,
} ucp_worker_address_attr_field;

// What wakes a worker. Every kind of event does, whichever are named.
typedef enum ucp_wakeup_event_types {
  UCP_WAKEUP_RMA = 1,
  UCP_WAKEUP_AMO = 2,
  UCP_WAKEUP_TAG_SEND = 4,
  UCP_WAKEUP_TAG_RECV = 8,
  UCP_WAKEUP_TX = 1024,
  UCP_WAKEUP_RX = 2048,
  UCP_WAKEUP_EDGE = 65536,
} ucp_wakeup_event_t;

// Fields of `ucp_listener_params_t`.
typedef enum ucp_listener_params_field {
  UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1,
  UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 2,
  UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 4,
} ucp_listener_params_field;

// Fields of `ucp_listener_attr_t`.
typedef enum ucp_listener_attr_field {
  UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1,
} ucp_listener_attr_field;

// Fields of `ucp_conn_request_attr_t`.
typedef enum ucp_conn_request_attr_field {
  UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1,
  UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 2,
} ucp_conn_request_attr_field;

// Fields of `ucp_ep_params_t`.
typedef enum ucp_ep_params_field {
  UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1,
  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 2,
  UCP_EP_PARAM_FIELD_ERR_HANDLER = 4,
  UCP_EP_PARAM_FIELD_USER_DATA = 8,
  UCP_EP_PARAM_FIELD_SOCK_ADDR = 16,
  UCP_EP_PARAM_FIELD_FLAGS = 32,
  UCP_EP_PARAM_FIELD_CONN_REQUEST = 64,
  UCP_EP_PARAM_FIELD_NAME = 128,
  UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 256,
} ucp_ep_params_field;

// Flags of an endpoint.
typedef enum ucp_ep_params_flags_field {
  UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1,
  UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 2,
  UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 4,
} ucp_ep_params_flags_field;

// Whether a peer's death is handled. It is in the first two modes, and the third is refused.
typedef enum ucp_err_handling_mode {
  UCP_ERR_HANDLING_MODE_NONE = 0,
  UCP_ERR_HANDLING_MODE_PEER = 1,
  UCP_ERR_HANDLING_MODE_FAILOVER = 2,
} ucp_err_handling_mode_t;

// Fields of `ucp_ep_attr_t`.
typedef enum ucp_ep_attr_field {
  UCP_EP_ATTR_FIELD_NAME = 1,
  UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 2,
  UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 4,
  UCP_EP_ATTR_FIELD_TRANSPORTS = 8,
  UCP_EP_ATTR_FIELD_USER_DATA = 16,
} ucp_ep_attr_field;

// Flags of `ucp_ep_close_nbx`.
typedef enum ucp_ep_close_flags {
  UCP_EP_CLOSE_FLAG_FORCE = 1,
} ucp_ep_close_flags_t;

// Modes of `ucp_ep_close_nb`.
typedef enum ucp_ep_close_mode {
  UCP_EP_CLOSE_MODE_FORCE = 0,
  UCP_EP_CLOSE_MODE_FLUSH = 1,
} ucp_ep_close_mode;

// Fields of `ucp_ep_evaluate_perf_param_t`.
typedef enum ucp_ep_perf_param_field {
  UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1,
} ucp_ep_perf_param_field_t;

// Fields of `ucp_ep_evaluate_perf_attr_t`.
typedef enum ucp_ep_perf_attr_field {
  UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1,
} ucp_ep_perf_attr_field_t;

// Fields of `ucp_mem_map_params_t`.
typedef enum ucp_mem_map_params_field {
  UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1,
  UCP_MEM_MAP_PARAM_FIELD_LENGTH = 2,
  UCP_MEM_MAP_PARAM_FIELD_FLAGS = 4,
  UCP_MEM_MAP_PARAM_FIELD_PROT = 8,
  UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 16,
  UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 32,
} ucp_mem_map_params_field;

// Flags of `ucp_mem_map`. With or without `LOCK`, a device pins the memory at once.
typedef enum ucp_mem_map_flags {
  UCP_MEM_MAP_NONBLOCK = 1,
  UCP_MEM_MAP_ALLOCATE = 2,
  UCP_MEM_MAP_FIXED = 4,
  UCP_MEM_MAP_SYMMETRIC_RKEY = 8,
  UCP_MEM_MAP_LOCK = 16,
} ucp_mem_map_flags;

// Who may do what to mapped memory.
typedef enum ucp_mem_map_prot {
  UCP_MEM_MAP_PROT_LOCAL_READ = 1,
  UCP_MEM_MAP_PROT_LOCAL_WRITE = 2,
  UCP_MEM_MAP_PROT_REMOTE_READ = 256,
  UCP_MEM_MAP_PROT_REMOTE_WRITE = 512,
} ucp_mem_map_prot;

// Fields of `ucp_mem_attr_t`.
typedef enum ucp_mem_attr_field {
  UCP_MEM_ATTR_FIELD_ADDRESS = 1,
  UCP_MEM_ATTR_FIELD_LENGTH = 2,
  UCP_MEM_ATTR_FIELD_MEM_TYPE = 4,
} ucp_mem_attr_field;

// Fields of `ucp_mem_advise_params_t`.
typedef enum ucp_mem_advise_params_field {
  UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1,
  UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 2,
  UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 4,
} ucp_mem_advise_params_field;

// How mapped memory will be used.
typedef enum ucp_mem_advice {
  UCP_MADV_NORMAL = 0,
  UCP_MADV_WILLNEED = 1,
} ucp_mem_advice_t;

// Fields of `ucp_memh_pack_params_t`.
typedef enum ucp_memh_pack_params_field {
  UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1,
} ucp_memh_pack_params_field;

// Flags of `ucp_memh_pack`. Exporting is not supported.
typedef enum ucp_memh_pack_flags {
  UCP_MEMH_PACK_FLAG_EXPORT = 1,
} ucp_memh_pack_flags;

// The class in a datatype's low bits. Strided types are not supported.
typedef enum ucp_dt_type {
  UCP_DATATYPE_CONTIG = 0,
  UCP_DATATYPE_STRIDED = 1,
  UCP_DATATYPE_IOV = 2,
  UCP_DATATYPE_SGL = 4,
  UCP_DATATYPE_GENERIC = 7,
  UCP_DATATYPE_SHIFT = 3,
  UCP_DATATYPE_CLASS_MASK = 7,
} ucp_dt_type;

// Fields of `ucp_dt_local_sgl_t`.
typedef enum ucp_dt_local_sgl_field {
  UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1,
  UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 2,
  UCP_DT_LOCAL_SGL_FIELD_MEMHS = 4,
  UCP_DT_LOCAL_SGL_FIELD_COUNTS = 8,
  UCP_DT_LOCAL_SGL_FIELD_STRIDES = 16,
} ucp_dt_local_sgl_field;

// Fields of `ucp_dt_remote_sgl_t`.
typedef enum ucp_dt_remote_sgl_field {
  UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1,
  UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 2,
  UCP_DT_REMOTE_SGL_FIELD_RKEYS = 4,
} ucp_dt_remote_sgl_field;

// Fields of `ucp_device_mem_list_elem_t`.
typedef enum ucp_device_mem_list_elem_field {
  UCP_DEVICE_MEM_LIST_ELEM_FIELD_MEMH = 1,
  UCP_DEVICE_MEM_LIST_ELEM_FIELD_RKEY = 2,
  UCP_DEVICE_MEM_LIST_ELEM_FIELD_LOCAL_ADDR = 4,
  UCP_DEVICE_MEM_LIST_ELEM_FIELD_REMOTE_ADDR = 8,
  UCP_DEVICE_MEM_LIST_ELEM_FIELD_LENGTH = 16,
  UCP_DEVICE_MEM_LIST_ELEM_FIELD_EP = 32,
} ucp_device_mem_list_elem_field;

// Fields of `ucp_device_mem_list_params_t`.
typedef enum ucp_device_mem_list_params_field {
  UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENTS = 1,
  UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENT_SIZE = 2,
  UCP_DEVICE_MEM_LIST_PARAMS_FIELD_NUM_ELEMENTS = 4,
  UCP_DEVICE_MEM_LIST_PARAMS_FIELD_WORKER = 8,
} ucp_device_mem_list_params_field;

// Fields of `ucp_device_counter_params_t`.
typedef enum ucp_device_counter_params_field {
  UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE = 1,
  UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH = 2,
} ucp_device_counter_params_field;

// Fields of `ucp_datatype_attr_t`.
typedef enum ucp_datatype_attr_field {
  UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1,
  UCP_DATATYPE_ATTR_FIELD_BUFFER = 2,
  UCP_DATATYPE_ATTR_FIELD_COUNT = 4,
} ucp_datatype_attr_field;

// Fields and flags of `ucp_request_param_t`.
typedef enum ucp_op_attr {
  UCP_OP_ATTR_FIELD_REQUEST = 1,
  UCP_OP_ATTR_FIELD_CALLBACK = 2,
  UCP_OP_ATTR_FIELD_USER_DATA = 4,
  UCP_OP_ATTR_FIELD_DATATYPE = 8,
  UCP_OP_ATTR_FIELD_FLAGS = 16,
  UCP_OP_ATTR_FIELD_REPLY_BUFFER = 32,
  UCP_OP_ATTR_FIELD_MEMORY_TYPE = 64,
  UCP_OP_ATTR_FIELD_RECV_INFO = 128,
  UCP_OP_ATTR_FIELD_MEMH = 256,
  UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 512,
  UCP_OP_ATTR_FIELD_REMOTE = 1024,
  UCP_OP_ATTR_FIELD_REMOTE_COUNT = 2048,
  UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 65536,
  UCP_OP_ATTR_FLAG_FAST_CMPL = 131072,
  UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 262144,
  UCP_OP_ATTR_FLAG_MULTI_SEND = 524288,
} ucp_op_attr_t;

// Fields of `ucp_request_attr_t`.
typedef enum ucp_req_attr_field {
  UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1,
  UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 2,
  UCP_REQUEST_ATTR_FIELD_STATUS = 4,
  UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 8,
} ucp_req_attr_field;

// Flags of a stream receive.
typedef enum ucp_stream_recv_flags {
  UCP_STREAM_RECV_FLAG_WAITALL = 1,
} ucp_stream_recv_flags_t;

// Fields of `ucp_am_handler_param_t`.
typedef enum ucp_am_handler_param_field {
  UCP_AM_HANDLER_PARAM_FIELD_ID = 1,
  UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 2,
  UCP_AM_HANDLER_PARAM_FIELD_CB = 4,
  UCP_AM_HANDLER_PARAM_FIELD_ARG = 8,
} ucp_am_handler_param_field;

// Flags of a handler. Messages always arrive whole.
typedef enum ucp_am_cb_flags {
  UCP_AM_FLAG_WHOLE_MSG = 1,
  UCP_AM_FLAG_PERSISTENT_DATA = 2,
} ucp_am_cb_flags;

// Flags of an active message. The header is always copied.
typedef enum ucp_send_am_flags {
  UCP_AM_SEND_FLAG_REPLY = 1,
  UCP_AM_SEND_FLAG_EAGER = 2,
  UCP_AM_SEND_FLAG_RNDV = 4,
  UCP_AM_SEND_FLAG_COPY_HEADER = 8,
  UCP_AM_SEND_REPLY = 1,
} ucp_send_am_flags;

// What a `ucp_am_callback_t` is told.
typedef enum ucp_cb_param_flags {
  UCP_CB_PARAM_FLAG_DATA = 1,
} ucp_cb_param_flags;

// What a `ucp_am_recv_callback_t` is told.
typedef enum ucp_am_recv_attr {
  UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1,
  UCP_AM_RECV_ATTR_FLAG_DATA = 65536,
  UCP_AM_RECV_ATTR_FLAG_RNDV = 131072,
} ucp_am_recv_attr_t;

// Operations of `ucp_atomic_op_nbx`.
typedef enum ucp_atomic_op {
  UCP_ATOMIC_OP_ADD = 0,
  UCP_ATOMIC_OP_SWAP = 1,
  UCP_ATOMIC_OP_CSWAP = 2,
  UCP_ATOMIC_OP_AND = 3,
  UCP_ATOMIC_OP_OR = 4,
  UCP_ATOMIC_OP_XOR = 5,
  UCP_ATOMIC_OP_LAST = 6,
} ucp_atomic_op_t;

// Operations of `ucp_atomic_post`.
typedef enum ucp_atomic_post_op {
  UCP_ATOMIC_POST_OP_ADD = 0,
  UCP_ATOMIC_POST_OP_AND = 1,
  UCP_ATOMIC_POST_OP_OR = 2,
  UCP_ATOMIC_POST_OP_XOR = 3,
  UCP_ATOMIC_POST_OP_LAST = 4,
} ucp_atomic_post_op_t;

// Operations of `ucp_atomic_fetch_nb`.
typedef enum ucp_atomic_fetch_op {
  UCP_ATOMIC_FETCH_OP_FADD = 0,
  UCP_ATOMIC_FETCH_OP_SWAP = 1,
  UCP_ATOMIC_FETCH_OP_CSWAP = 2,
  UCP_ATOMIC_FETCH_OP_FAND = 3,
  UCP_ATOMIC_FETCH_OP_FOR = 4,
  UCP_ATOMIC_FETCH_OP_FXOR = 5,
  UCP_ATOMIC_FETCH_OP_LAST = 6,
} ucp_atomic_fetch_op_t;

extern const char *ucs_memory_type_names[];
extern const char *ucs_memory_type_descs[];
extern const char *ucs_thread_mode_names[];

// The packed address of a worker.
typedef struct ucp_address ucp_address_t;

// Settings for a context.
typedef struct ucp_config ucp_config_t;

// What such a handle points to.
typedef struct ucp_device_local_mem_list ucp_device_local_mem_list_t;

// What such a handle points to.
typedef struct ucp_device_remote_mem_list ucp_device_remote_mem_list_t;

// Facts about the library.
typedef struct ucp_lib_attr {
  uint64_t field_mask;
  ucs_thread_mode_t max_thread_level;
} ucp_lib_attr_t;

// Sets up the caller's bytes of a request, once in their life.
typedef void (*ucp_request_init_callback_t)(void *request);

// Undoes that when the worker is destroyed.
typedef void (*ucp_request_cleanup_callback_t)(void *request);

// What a context is made from.
typedef struct ucp_params {
  uint64_t field_mask;
  uint64_t features;
  size_t request_size;
  ucp_request_init_callback_t request_init;
  ucp_request_cleanup_callback_t request_cleanup;
  uint64_t tag_sender_mask;
  int mt_workers_shared;
  size_t estimated_num_eps;
  size_t estimated_num_ppn;
  const char *name;
  size_t node_local_id;
} ucp_params_t;

// Facts about a context. `request_size` is the room needed before a caller's own request.
typedef struct ucp_context_attr {
  uint64_t field_mask;
  size_t request_size;
  ucs_thread_mode_t thread_mode;
  uint64_t memory_types;
  char name[32];
  size_t device_counter_size;
} ucp_context_attr_t;

// One word of a set of processors.
typedef unsigned long ucs_cpu_mask_t;

// A set of processors.
typedef struct ucs_cpu_set {
  ucs_cpu_mask_t ucs_bits[16];
} ucs_cpu_set_t;

// What a worker is made from.
typedef struct ucp_worker_params {
  uint64_t field_mask;
  ucs_thread_mode_t thread_mode;
  struct ucs_cpu_set cpu_mask;
  unsigned int events;
  void *user_data;
  int event_fd;
  uint64_t flags;
  const char *name;
  size_t am_alignment;
  uint64_t client_id;
} ucp_worker_params_t;

// Facts about a worker.
typedef struct ucp_worker_attr {
  uint64_t field_mask;
  ucs_thread_mode_t thread_mode;
  uint32_t address_flags;
  struct ucp_address *address;
  size_t address_length;
  size_t max_am_header;
  char name[32];
  size_t max_debug_string;
} ucp_worker_attr_t;

// Facts about a worker's address.
typedef struct ucp_worker_address_attr {
  uint64_t field_mask;
  uint64_t worker_uid;
} ucp_worker_address_attr_t;

// An endpoint has failed. It must still be closed.
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

// What to call when an endpoint fails.
typedef struct ucp_err_handler {
  ucp_err_handler_cb_t cb;
  void *arg;
} ucp_err_handler_t;

// A socket address.
typedef struct ucs_sock_addr {
  const struct sockaddr *addr;
  socklen_t addrlen;
} ucs_sock_addr_t;

// What an endpoint is made from.
typedef struct ucp_ep_params {
  uint64_t field_mask;
  const struct ucp_address *address;
  ucp_err_handling_mode_t err_mode;
  struct ucp_err_handler err_handler;
  void *user_data;
  unsigned int flags;
  struct ucs_sock_addr sockaddr;
  ucp_conn_request_h conn_request;
  const char *name;
  struct ucs_sock_addr local_sockaddr;
} ucp_ep_params_t;

// NULL for success, a negative status for a failure, or a request.
typedef void *ucs_status_ptr_t;

// An operation has ended.
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);

// The tag of a message.
typedef uint64_t ucp_tag_t;

// The sender's tag and the length of its message.
typedef struct ucp_tag_recv_info {
  ucp_tag_t sender_tag;
  size_t length;
} ucp_tag_recv_info_t;

// A tag receive has ended.
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status, const struct ucp_tag_recv_info *info, void *user_data);

// A stream receive has ended.
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length, void *user_data);

// The payload of an active message has been received.
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length, void *user_data);

// The callback of an operation.
typedef union ucp_request_callback_t {
  ucp_send_nbx_callback_t send;
  ucp_tag_recv_nbx_callback_t recv;
  ucp_stream_recv_nbx_callback_t recv_stream;
  ucp_am_recv_data_nbx_callback_t recv_am;
} ucp_request_callback_t;

// How a buffer is laid out: contiguous, a list of pieces, or generic.
typedef uint64_t ucp_datatype_t;

// Where a receive that ends within its call puts what it learnt.
typedef union ucp_request_recv_info_t {
  size_t *length;
  struct ucp_tag_recv_info *tag_info;
} ucp_request_recv_info_t;

// The options of an operation.
typedef struct ucp_request_param {
  uint32_t op_attr_mask;
  uint32_t flags;
  void *request;
  union ucp_request_callback_t cb;
  ucp_datatype_t datatype;
  void *user_data;
  void *reply_buffer;
  ucs_memory_type_t memory_type;
  union ucp_request_recv_info_t recv_info;
  ucp_mem_h memh;
  ucp_datatype_t remote_datatype;
  const void *remote;
  size_t remote_count;
} ucp_request_param_t;

// One lane of an endpoint.
typedef struct ucp_transport_entry {
  const char *transport_name;
  const char *device_name;
} ucp_transport_entry_t;

// Room for an endpoint's lanes.
typedef struct ucp_transports {
  struct ucp_transport_entry *entries;
  unsigned int num_entries;
  size_t entry_size;
} ucp_transports_t;

// Facts about an endpoint.
typedef struct ucp_ep_attr {
  uint64_t field_mask;
  char name[32];
  struct sockaddr_storage local_sockaddr;
  struct sockaddr_storage remote_sockaddr;
  struct ucp_transports transports;
  void *user_data;
} ucp_ep_attr_t;

// The message whose time is to be estimated.
typedef struct ucp_ep_evaluate_perf_param {
  uint64_t field_mask;
  size_t message_size;
} ucp_ep_evaluate_perf_param_t;

// An estimate, in seconds.
typedef struct ucp_ep_evaluate_perf_attr {
  uint64_t field_mask;
  double estimated_time;
} ucp_ep_evaluate_perf_attr_t;

// A client has been accepted.
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

// What to call with each accepted client.
typedef struct ucp_listener_accept_handler {
  ucp_listener_accept_callback_t cb;
  void *arg;
} ucp_listener_accept_handler_t;

// A client waits for `ucp_ep_create` or `ucp_listener_reject`.
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

// What to call with each client that waits for a verdict.
typedef struct ucp_listener_conn_handler {
  ucp_listener_conn_callback_t cb;
  void *arg;
} ucp_listener_conn_handler_t;

// What a listener is made from.
typedef struct ucp_listener_params {
  uint64_t field_mask;
  struct ucs_sock_addr sockaddr;
  struct ucp_listener_accept_handler accept_handler;
  struct ucp_listener_conn_handler conn_handler;
} ucp_listener_params_t;

// Facts about a listener.
typedef struct ucp_listener_attr {
  uint64_t field_mask;
  struct sockaddr_storage sockaddr;
} ucp_listener_attr_t;

// Facts about a waiting client.
typedef struct ucp_conn_request_attr {
  uint64_t field_mask;
  struct sockaddr_storage client_address;
  uint64_t client_id;
} ucp_conn_request_attr_t;

// Facts about a request.
typedef struct ucp_request_attr {
  uint64_t field_mask;
  char *debug_string;
  size_t debug_string_size;
  ucs_status_t status;
  ucs_memory_type_t mem_type;
} ucp_request_attr_t;

// The functions of a generic datatype.
typedef struct ucp_generic_dt_ops {
  void *(*start_pack)(void *context, const void *buffer, size_t count);
  void *(*start_unpack)(void *context, void *buffer, size_t count);
  size_t (*packed_size)(void *state);
  size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
  ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
  void (*finish)(void *state);
} ucp_generic_dt_ops_t;

// Facts about a datatype.
typedef struct ucp_datatype_attr {
  uint64_t field_mask;
  size_t packed_size;
  const void *buffer;
  size_t count;
} ucp_datatype_attr_t;

// An operation has ended.
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);

// A tag receive has ended.
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status, struct ucp_tag_recv_info *info);

// What comes with an active message.
typedef struct ucp_am_recv_param {
  uint64_t recv_attr;
  ucp_ep_h reply_ep;
} ucp_am_recv_param_t;

// An active message has arrived.
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length, void *data, size_t length, const struct ucp_am_recv_param *param);

// A handler of active messages.
typedef struct ucp_am_handler_param {
  uint64_t field_mask;
  unsigned int id;
  uint32_t flags;
  ucp_am_recv_callback_t cb;
  void *arg;
} ucp_am_handler_param_t;

// An active message has arrived.
typedef ucs_status_t (*ucp_am_callback_t)(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned int flags);

// A stream receive has ended.
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

// An endpoint with stream bytes to read.
typedef struct ucp_stream_poll_ep {
  ucp_ep_h ep;
  void *user_data;
  unsigned int flags;
  uint8_t reserved[16];
} ucp_stream_poll_ep_t;

// Memory to map or to allocate. An `exported_memh_buffer` is refused.
typedef struct ucp_mem_map_params {
  uint64_t field_mask;
  void *address;
  size_t length;
  unsigned int flags;
  unsigned int prot;
  ucs_memory_type_t memory_type;
  const void *exported_memh_buffer;
} ucp_mem_map_params_t;

// Facts about mapped memory.
typedef struct ucp_mem_attr {
  uint64_t field_mask;
  void *address;
  size_t length;
  ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

// Advice about a part of mapped memory.
typedef struct ucp_mem_advise_params {
  uint64_t field_mask;
  void *address;
  size_t length;
  ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

// How to pack a key.
typedef struct ucp_memh_pack_params {
  uint64_t field_mask;
  uint64_t flags;
} ucp_memh_pack_params_t;

// Has no fields yet.
typedef struct ucp_memh_buffer_release_params {
  uint64_t field_mask;
} ucp_memh_buffer_release_params_t;

// Has no fields yet.
typedef struct ucp_rkey_compare_params {
  uint64_t field_mask;
} ucp_rkey_compare_params_t;

// One entry of such a list.
typedef struct ucp_device_mem_list_elem {
  uint64_t field_mask;
  ucp_mem_h memh;
  void *local_addr;
  size_t length;
  uint64_t remote_addr;
  ucp_rkey_h rkey;
  ucp_ep_h ep;
} ucp_device_mem_list_elem_t;

// What such a list is made from.
typedef struct ucp_device_mem_list_params {
  uint64_t field_mask;
  size_t element_size;
  size_t num_elements;
  ucp_worker_h worker;
  const struct ucp_device_mem_list_elem *elements;
} ucp_device_mem_list_params_t;

// A list of local memory for a GPU's kernels.
typedef struct ucp_device_local_mem_list *ucp_device_local_mem_list_h;

// A list of peers' memory for a GPU's kernels.
typedef struct ucp_device_remote_mem_list *ucp_device_remote_mem_list_h;

// Where a counter lies.
typedef struct ucp_device_counter_params {
  uint64_t field_mask;
  ucs_memory_type_t mem_type;
  ucp_mem_h memh;
} ucp_device_counter_params_t;

// One piece of a list of buffers.
typedef struct ucp_dt_iov {
  void *buffer;
  size_t length;
} ucp_dt_iov_t;

// The local pieces of a scattered put or get. A piece cannot be repeated, so any count is 1.
typedef struct ucp_dt_local_sgl {
  uint64_t field_mask;
  void *const *buffers;
  const size_t *lengths;
  const ucp_mem_h *memhs;
  const size_t *counts;
  const size_t *strides;
} ucp_dt_local_sgl_t;

// Their places at the peer, in the same order and with the same lengths.
typedef struct ucp_dt_remote_sgl {
  uint64_t field_mask;
  const uint64_t *remote_addrs;
  const size_t *lengths;
  const ucp_rkey_h *rkeys;
} ucp_dt_remote_sgl_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// A status in words. Bindings match on them, so they are those of UCX.
const char *ucs_status_string(ucs_status_t status);

// Reads the settings: `PREFIX_UCX_NAME`, else `UCX_NAME`, else the file if it exists, else
// `ucx.conf`. Both `env_prefix` and `filename` may be NULL.
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, struct ucp_config **config_p);

// Frees settings. Contexts that were made from them keep their own copy.
void ucp_config_release(struct ucp_config *config);

// Changes one setting, named without `UCX_`. Settings of UCX that rucx lacks are ignored, and a
// name that neither has gives `UCS_ERR_INVALID_PARAM`.
ucs_status_t ucp_config_modify(struct ucp_config *config, const char *name, const char *value);

// Prints the settings, and then those that were given and that only UCX has.
void ucp_config_print(const struct ucp_config *config, FILE *stream, const char *title, ucs_config_print_flags_t print_flags);

// Gives the newest release of UCX whose programs this library serves.
void ucp_get_version(unsigned int *major_version, unsigned int *minor_version, unsigned int *release_number);

// The same as text.
const char *ucp_get_version_string(void);

// Tells facts about the library.
ucs_status_t ucp_lib_query(struct ucp_lib_attr *attr);

// Makes a context, from the environment if `config` is NULL. Programs call it as `ucp_init`.
ucs_status_t ucp_init_version(unsigned int api_major_version, unsigned int api_minor_version, const struct ucp_params *params, const struct ucp_config *config, ucp_context_h *context_p);

// Frees a context. Its devices close with the last of its workers and mappings.
void ucp_cleanup(ucp_context_h context);

// Tells facts about a context.
ucs_status_t ucp_context_query(ucp_context_h context, struct ucp_context_attr *attr);

// Makes a worker, in exactly the thread mode asked for.
ucs_status_t ucp_worker_create(ucp_context_h context, const struct ucp_worker_params *params, ucp_worker_h *worker_p);

// Waits until what was sent has reached each peer's host, then frees the worker with its
// endpoints, listeners and requests. Unfinished operations get no callback.
void ucp_worker_destroy(ucp_worker_h worker);

// Tells facts about a worker. Release the address with `ucp_worker_release_address`.
ucs_status_t ucp_worker_query(ucp_worker_h worker, struct ucp_worker_attr *attr);

// Gives a worker's address. Whoever has it can connect.
ucs_status_t ucp_worker_get_address(ucp_worker_h worker, struct ucp_address **address_p, size_t *address_length_p);

// Frees an address.
void ucp_worker_release_address(ucp_worker_h _worker, struct ucp_address *address);

// Tells which worker an address belongs to.
ucs_status_t ucp_worker_address_query(struct ucp_address *address, struct ucp_worker_address_attr *attr);

// Moves data and runs callbacks. It returns 0 if nothing happened.
unsigned int ucp_worker_progress(ucp_worker_h worker);

// Gives the descriptor that becomes readable after `ucp_worker_arm` when there is work.
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);

// Asks for the descriptor to become readable when there is work. `UCS_ERR_BUSY` means that there
// is work now: make progress, and ask again.
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

// Sleeps until there may be work, or until `ucp_worker_signal`. While messages come in quick
// succession it polls for up to 60 microseconds first, except in `UCS_THREAD_MODE_MULTI`.
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

// Pauses for a moment in a loop that watches `address`.
void ucp_worker_wait_mem(ucp_worker_h _worker, void *_address);

// Wakes a worker. Any thread may call it, in any thread mode.
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

// Makes an endpoint from a worker's address, a listener's socket address or a waiting client. It
// never waits for the peer, and operations may be posted at once.
ucs_status_t ucp_ep_create(ucp_worker_h worker, const struct ucp_ep_params *params, ucp_ep_h *ep_p);

// Changes an endpoint's error handler, user data or name.
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const struct ucp_ep_params *params);

// Closes an endpoint after a flush, or with `UCP_EP_CLOSE_FLAG_FORCE` at once, by cancelling what
// is unfinished. Receives from its stream end within the call, and other operations in progress
// calls. The handle is then gone. A peer that has left already is no error.
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const struct ucp_request_param *param);

// The older form of `ucp_ep_close_nbx`.
ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned int mode);

// The oldest form of a flushing close.
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);

// A flushing close that makes progress until it has ended.
void ucp_ep_destroy(ucp_ep_h ep);

// Tells facts about an endpoint. Only one that a listener introduced has socket addresses.
ucs_status_t ucp_ep_query(ucp_ep_h ep, struct ucp_ep_attr *attr);

// Estimates the time of one message from the nominal figures of the endpoint's lane.
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const struct ucp_ep_evaluate_perf_param *param, struct ucp_ep_evaluate_perf_attr *attr);

// Listens at a socket address, with exactly one of the two handlers. Port 0 takes a free port.
ucs_status_t ucp_listener_create(ucp_worker_h worker, const struct ucp_listener_params *params, ucp_listener_h *listener_p);

// Stops listening. Clients that the handler was given can still be accepted.
void ucp_listener_destroy(ucp_listener_h listener);

// Tells where a listener listens.
ucs_status_t ucp_listener_query(ucp_listener_h listener, struct ucp_listener_attr *attr);

// Turns a client down. Its endpoint fails with `UCS_ERR_REJECTED`.
ucs_status_t ucp_listener_reject(ucp_listener_h _listener, ucp_conn_request_h conn_request);

// Tells who a waiting client is. Its id is 0 if it sent none.
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, struct ucp_conn_request_attr *attr);

// Prints a context's transports and devices.
void ucp_context_print_info(ucp_context_h context, FILE *stream);

// Prints a worker's interfaces and counters.
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

// Prints an endpoint's state, lanes and protocols, and why it has no other lanes.
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

// Allocates and maps memory of a size such as `64K` or `64K,cuda`, prints the outcome, and frees it again.
void ucp_mem_print_info(const char *mem_size, ucp_context_h context, FILE *stream);

// Gives storage for `UCP_OP_ATTR_FIELD_REQUEST`, until `ucp_request_free`.
void *ucp_request_alloc(ucp_worker_h worker);

// Lets go of a request. An unfinished operation goes on, without its callback.
void ucp_request_free(void *request);

// Lets go of a request. An unfinished operation goes on, and still calls back.
void ucp_request_release(void *request);

// Ends a tag receive that has no message yet, calling back at once. Anything else goes on.
void ucp_request_cancel(ucp_worker_h worker, void *request);

// `UCS_INPROGRESS`, or how the operation ended.
ucs_status_t ucp_request_check_status(void *request);

// Whether the operation has ended.
int ucp_request_is_completed(void *request);

// Like `ucp_request_check_status`, and fills in `info` for a tag receive that has ended.
ucs_status_t ucp_request_test(void *request, struct ucp_tag_recv_info *info);

// The same as `ucp_request_test`.
ucs_status_t ucp_tag_recv_request_test(void *request, struct ucp_tag_recv_info *info);

// Like `ucp_request_check_status`, and gives the length of a stream receive that has ended.
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

// Tells facts about a request.
ucs_status_t ucp_request_query(void *request, struct ucp_request_attr *attr);

// Makes a generic datatype from a copy of `ops`.
ucs_status_t ucp_dt_create_generic(const struct ucp_generic_dt_ops *ops, void *context, ucp_datatype_t *datatype_p);

// Frees a datatype of any class. Operations that use it go on.
void ucp_dt_destroy(ucp_datatype_t datatype);

// Tells the packed size of `count` elements, by default of one.
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, struct ucp_datatype_attr *attr);

// Sends a tagged message. Completion frees the buffer, and the message then needs no further call.
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag, const struct ucp_request_param *param);

// The older form of `ucp_tag_send_nbx`.
ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype, ucp_tag_t tag, ucp_send_callback_t cb);

// The older form of `ucp_tag_send_nbx` with the caller's own request.
ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype, ucp_tag_t tag, void *req);

// Sends a tagged message that completes only once a receive has matched it.
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag, const struct ucp_request_param *param);

// The older form of `ucp_tag_send_sync_nbx`.
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype, ucp_tag_t tag, ucp_send_callback_t cb);

// Receives the earliest message whose tag equals `tag` in the bits of `tag_mask`. With
// `UCP_OP_ATTR_FLAG_NO_IMM_CMPL`, the callback may run within the call.
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag, ucp_tag_t tag_mask, const struct ucp_request_param *param);

// The older form of `ucp_tag_recv_nbx`. It always gives a request, and may call back at once.
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t tag_mask, ucp_tag_recv_callback_t cb);

// The older form of `ucp_tag_recv_nbx` with the caller's own request, which tells the outcome.
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t tag_mask, void *req);

// Looks for a message that a receive would get now, without making progress. With `remove`, the
// message leaves matching and must be passed to `ucp_tag_msg_recv_nbx`.
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask, int remove, struct ucp_tag_recv_info *info);

// Receives a message that a probe removed.
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_message_h message, const struct ucp_request_param *param);

// The older form of `ucp_tag_msg_recv_nbx`. It always gives a request, and may call back at once.
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype, ucp_tag_message_h message, ucp_tag_recv_callback_t cb);

// Sends an active message. The header lies in host memory, and is copied within the call.
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned int id, const void *header, size_t header_length, const void *buffer, size_t count, const struct ucp_request_param *param);

// The older form of `ucp_am_send_nbx`, which has no header and is eager.
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count, ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned int flags);

// Receives the payload that a running handler was given, or that one has kept, and releases
// `data_desc`. With `UCP_AM_RECV_ATTR_FLAG_RNDV` it always gives a request.
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer, size_t count, const struct ucp_request_param *param);

// Releases a payload that a handler kept by returning `UCS_INPROGRESS`.
void ucp_am_data_release(ucp_worker_h worker, void *data);

// Sets the handler of an id from 0 to 65535, or with a NULL `cb` removes it.
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker, const struct ucp_am_handler_param *param);

// The older form of `ucp_worker_set_am_recv_handler`, whose handler always gets the payload.
ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t cb, void *arg, uint32_t flags);

// Appends bytes to the stream toward the paired endpoint.
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, const struct ucp_request_param *param);

// The older form of `ucp_stream_send_nbx`.
ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned int flags);

// Receives as many whole elements as have arrived, at least one, or with
// `UCP_STREAM_RECV_FLAG_WAITALL` all. If it ends within the call, `length` tells the bytes.
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length, const struct ucp_request_param *param);

// The older form of `ucp_stream_recv_nbx`.
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count, ucp_datatype_t datatype, ucp_stream_recv_callback_t cb, size_t *length, unsigned int flags);

// Takes bytes that have arrived, until `ucp_stream_data_release`. NULL if there are none.
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);

// Frees what `ucp_stream_recv_data_nb` gave.
void ucp_stream_data_release(ucp_ep_h _ep, void *data);

// Lists endpoints that have unread bytes, and returns how many.
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, struct ucp_stream_poll_ep *poll_eps, size_t max_eps, unsigned int _flags);

// Lets peers with the key reach memory, or with `UCP_MEM_MAP_ALLOCATE` allocates memory that
// local peers reach by plain loads and stores. Allocated memory lies at the given address if that
// is free, and with `UCP_MEM_MAP_FIXED` replaces what was mapped there. An empty mapping lies at NULL.
// With a CUDA `memory_type` it allocates in the thread's current CUDA context, at any address.
ucs_status_t ucp_mem_map(ucp_context_h context, const struct ucp_mem_map_params *params, ucp_mem_h *memh_p);

// Ends peers' access to memory, and frees it if it was allocated.
ucs_status_t ucp_mem_unmap(ucp_context_h _context, ucp_mem_h memh);

// Tells where mapped memory lies.
ucs_status_t ucp_mem_query(ucp_mem_h memh, struct ucp_mem_attr *attr);

// Checks the range, and needs no advice: what a device reaches is pinned when it is mapped.
ucs_status_t ucp_mem_advise(ucp_context_h _context, ucp_mem_h memh, struct ucp_mem_advise_params *params);

// Packs the key to mapped memory, until `ucp_rkey_buffer_release`.
ucs_status_t ucp_rkey_pack(ucp_context_h _context, ucp_mem_h memh, void **rkey_buffer_p, size_t *size_p);

// The newer form of `ucp_rkey_pack`.
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const struct ucp_memh_pack_params *params, void **buffer_p, size_t *buffer_size_p);

// Frees a packed key.
void ucp_rkey_buffer_release(void *rkey_buffer);

// The newer form of `ucp_rkey_buffer_release`.
void ucp_memh_buffer_release(void *buffer, const struct ucp_memh_buffer_release_params *_params);

// Unpacks a key from the endpoint's peer.
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p);

// Gives a pointer to a peer's address, if that is host memory and is mapped into this process.
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t raddr, void **addr_p);

// Orders two keys. They are equal only if they are to the same mapping.
ucs_status_t ucp_rkey_compare(ucp_worker_h _worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2, const struct ucp_rkey_compare_params *_params, int *result);

// Frees a key. Operations that use it go on.
void ucp_rkey_destroy(ucp_rkey_h rkey);

// Writes to a peer's memory. Completion frees the buffer, and a flush proves arrival.
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey, const struct ucp_request_param *param);

// Reads from a peer's memory.
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey, const struct ucp_request_param *param);

// A put without a request. After `UCS_INPROGRESS` the buffer is ours until a flush.
ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

// A get without a request. After `UCS_INPROGRESS` the data is there after a flush.
ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

// The older form of `ucp_put_nbx`.
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey, ucp_send_callback_t cb);

// A put that makes progress until it completes.
ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

// The older form of `ucp_get_nbx`.
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey, ucp_send_callback_t cb);

// A get that makes progress until it completes.
ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

// Makes later puts, gets and atomics toward each peer take effect after earlier ones.
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

// Completes when the endpoint's earlier puts, gets and atomics have taken effect, and its
// earlier sends have left or wait for their receive.
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const struct ucp_request_param *param);

// The older form of `ucp_ep_flush_nbx`.
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned int flags, ucp_send_callback_t cb);

// A flush that makes progress until it completes.
ucs_status_t ucp_ep_flush(ucp_ep_h ep);

// Flushes every endpoint of a worker.
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const struct ucp_request_param *param);

// The older form of `ucp_worker_flush_nbx`.
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned int flags, ucp_send_callback_t cb);

// A flush that makes progress until it completes.
ucs_status_t ucp_worker_flush(ucp_worker_h worker);

// Runs an atomic on one word of a peer's memory; the operand is copied within the call. A reply
// buffer gets the word's earlier value. For compare-and-swap, the operand is the value to compare
// and the reply buffer brings the value to store.
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey, const struct ucp_request_param *param);

// The older form of `ucp_atomic_op_nbx` with a reply buffer.
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value, void *result, size_t op_size, uint64_t remote_addr, ucp_rkey_h rkey, ucp_send_callback_t cb);

// An atomic without a reply or a request. A flush proves that it took effect.
ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value, size_t op_size, uint64_t remote_addr, ucp_rkey_h rkey);

// Posts a 32-bit add.
ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey);

// A blocking 32-bit fetch-and-add.
ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey, uint32_t *result);

// A blocking 32-bit swap.
ucs_status_t ucp_atomic_swap32(ucp_ep_h ep, uint32_t swap, uint64_t remote_addr, ucp_rkey_h rkey, uint32_t *result);

// A blocking 32-bit compare-and-swap.
ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep, uint32_t compare, uint32_t swap, uint64_t remote_addr, ucp_rkey_h rkey, uint32_t *result);

// Posts a 64-bit add.
ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey);

// A blocking 64-bit fetch-and-add.
ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey, uint64_t *result);

// A blocking 64-bit swap.
ucs_status_t ucp_atomic_swap64(ucp_ep_h ep, uint64_t swap, uint64_t remote_addr, ucp_rkey_h rkey, uint64_t *result);

// A blocking 64-bit compare-and-swap.
ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep, uint64_t compare, uint64_t swap, uint64_t remote_addr, ucp_rkey_h rkey, uint64_t *result);

// Returns `UCS_ERR_UNSUPPORTED`.
ucs_status_t ucp_device_local_mem_list_create(const struct ucp_device_mem_list_params *_params, ucp_device_local_mem_list_h *_mem_list_h);

// Returns `UCS_ERR_UNSUPPORTED`.
ucs_status_t ucp_device_remote_mem_list_create(const struct ucp_device_mem_list_params *_params, ucp_device_remote_mem_list_h *_mem_list_h);

// Logs an error and returns 0, since no list can exist.
uint32_t ucp_device_get_mem_list_length(const void *mem_list_h);

// Logs an error for any pointer but NULL, since no list can exist.
void ucp_device_mem_list_release(void *mem_list_h);

// Sets a counter of 8 bytes to 0, in any kind of memory.
ucs_status_t ucp_device_counter_init(ucp_worker_h worker, const struct ucp_device_counter_params *_params, void *counter_ptr);

// Reads such a counter. If it cannot, it logs why and returns 0.
uint64_t ucp_device_counter_read(ucp_worker_h worker, const struct ucp_device_counter_params *_params, void *counter_ptr);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* UCP_DEF_H_ */

#include <ucp/api/ucp.h>
