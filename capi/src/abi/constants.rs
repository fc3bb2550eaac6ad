//! The enumerations of the ABI. To Rust they are integers, since C may pass any value.
#![allow(dead_code)] // Some exist for the header alone.

/// One C enumeration, for the header.
#[cfg(test)]
pub struct Enumeration {
    pub doc: &'static str,
    pub name: &'static str,
    pub packed: bool,
    pub members: &'static [(&'static str, i64)],
}

macro_rules! enumerations {
    ($(#[doc = $doc:literal] $name:ident: $type:ty { $($member:ident = $value:expr,)* })*) => {
        $(
            #[doc = $doc]
            pub type $name = $type;
            $(pub const $member: $name = $value;)*
        )*
        #[cfg(test)]
        pub const ENUMERATIONS: &[Enumeration] = &[$(Enumeration {
            doc: $doc,
            name: stringify!($name),
            packed: size_of::<$type>() == 1,
            members: &[$((stringify!($member), $member as i64)),*],
        }),*];
    };
}

/// The size of a name, with its terminator.
pub const UCP_ENTITY_NAME_MAX: usize = 32;

enumerations! {
    /// The outcome of a call or an operation.
    ucs_status_t: i8 {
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
    }
    /// Which threads may use a worker.
    ucs_thread_mode_t: u32 {
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_SERIALIZED = 1,
        UCS_THREAD_MODE_MULTI = 2,
        UCS_THREAD_MODE_LAST = 3,
    }
    /// Kinds of memory. The host's and CUDA's are supported.
    ucs_memory_type_t: u32 {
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
    }
    /// What `ucp_config_print` prints.
    ucs_config_print_flags_t: u32 {
        UCS_CONFIG_PRINT_CONFIG = 1 << 0,
        UCS_CONFIG_PRINT_HEADER = 1 << 1,
        UCS_CONFIG_PRINT_DOC = 1 << 2,
        UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
        UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4,
    }
    /// Fields of `ucp_params_t`.
    ucp_params_field: u64 {
        UCP_PARAM_FIELD_FEATURES = 1 << 0,
        UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
        UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
        UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
        UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
        UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
        UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
        UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
        UCP_PARAM_FIELD_NAME = 1 << 8,
        UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9,
    }
    /// What a context is wanted for. Any may be asked for, and only the calls of the last two can be refused.
    ucp_feature: u64 {
        UCP_FEATURE_TAG = 1 << 0,
        UCP_FEATURE_RMA = 1 << 1,
        UCP_FEATURE_AMO32 = 1 << 2,
        UCP_FEATURE_AMO64 = 1 << 3,
        UCP_FEATURE_WAKEUP = 1 << 4,
        UCP_FEATURE_STREAM = 1 << 5,
        UCP_FEATURE_AM = 1 << 6,
        UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
        UCP_FEATURE_DEVICE = 1 << 8,
    }
    /// Fields of `ucp_lib_attr_t`.
    ucp_lib_attr_field: u64 {
        UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0,
    }
    /// Fields of `ucp_context_attr_t`.
    ucp_context_attr_field: u64 {
        UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
        UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
        UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
        UCP_ATTR_FIELD_NAME = 1 << 3,
        UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4,
    }
    /// Fields of `ucp_worker_params_t`.
    ucp_worker_params_field: u64 {
        UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
        UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
        UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
        UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
        UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
        UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
        UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8,
    }
    /// Flags of a worker.
    ucp_worker_flags_t: u64 {
        UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0,
    }
    /// Fields of `ucp_worker_attr_t`.
    ucp_worker_attr_field: u64 {
        UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
        UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
        UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
        UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
        UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
    }
    /// What a worker's address holds.
    ucp_worker_address_flags_t: u32 {
        UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
    }
    /// Fields of `ucp_worker_address_attr_t`.
    ucp_worker_address_attr_field: u64 {
        UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0,
    }
    /// What wakes a worker. Every kind of event does, whichever are named.
    ucp_wakeup_event_t: u32 {
        UCP_WAKEUP_RMA = 1 << 0,
        UCP_WAKEUP_AMO = 1 << 1,
        UCP_WAKEUP_TAG_SEND = 1 << 2,
        UCP_WAKEUP_TAG_RECV = 1 << 3,
        UCP_WAKEUP_TX = 1 << 10,
        UCP_WAKEUP_RX = 1 << 11,
        UCP_WAKEUP_EDGE = 1 << 16,
    }
    /// Fields of `ucp_listener_params_t`.
    ucp_listener_params_field: u64 {
        UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
        UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2,
    }
    /// Fields of `ucp_listener_attr_t`.
    ucp_listener_attr_field: u64 {
        UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0,
    }
    /// Fields of `ucp_conn_request_attr_t`.
    ucp_conn_request_attr_field: u64 {
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1,
    }
    /// Fields of `ucp_ep_params_t`.
    ucp_ep_params_field: u64 {
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
        UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
        UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
        UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
        UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
        UCP_EP_PARAM_FIELD_NAME = 1 << 7,
        UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8,
    }
    /// Flags of an endpoint.
    ucp_ep_params_flags_field: u32 {
        UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
        UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
    }
    /// Whether a peer's death is handled. It is in the first two modes, and the third is refused.
    ucp_err_handling_mode_t: u32 {
        UCP_ERR_HANDLING_MODE_NONE = 0,
        UCP_ERR_HANDLING_MODE_PEER = 1,
        UCP_ERR_HANDLING_MODE_FAILOVER = 2,
    }
    /// Fields of `ucp_ep_attr_t`.
    ucp_ep_attr_field: u64 {
        UCP_EP_ATTR_FIELD_NAME = 1 << 0,
        UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
        UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
        UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
        UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4,
    }
    /// Flags of `ucp_ep_close_nbx`.
    ucp_ep_close_flags_t: u32 {
        UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
    }
    /// Modes of `ucp_ep_close_nb`.
    ucp_ep_close_mode: u32 {
        UCP_EP_CLOSE_MODE_FORCE = 0,
        UCP_EP_CLOSE_MODE_FLUSH = 1,
    }
    /// Fields of `ucp_ep_evaluate_perf_param_t`.
    ucp_ep_perf_param_field_t: u64 {
        UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0,
    }
    /// Fields of `ucp_ep_evaluate_perf_attr_t`.
    ucp_ep_perf_attr_field_t: u64 {
        UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0,
    }
    /// Fields of `ucp_mem_map_params_t`.
    ucp_mem_map_params_field: u64 {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
        UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
        UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
        UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
        UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5,
    }
    /// Flags of `ucp_mem_map`. With or without `LOCK`, a device pins the memory at once.
    ucp_mem_map_flags: u32 {
        UCP_MEM_MAP_NONBLOCK = 1 << 0,
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
        UCP_MEM_MAP_LOCK = 1 << 4,
    }
    /// Who may do what to mapped memory.
    ucp_mem_map_prot: u32 {
        UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
        UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
    }
    /// Fields of `ucp_mem_attr_t`.
    ucp_mem_attr_field: u64 {
        UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
        UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2,
    }
    /// Fields of `ucp_mem_advise_params_t`.
    ucp_mem_advise_params_field: u64 {
        UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
        UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2,
    }
    /// How mapped memory will be used.
    ucp_mem_advice_t: u32 {
        UCP_MADV_NORMAL = 0,
        UCP_MADV_WILLNEED = 1,
    }
    /// Fields of `ucp_memh_pack_params_t`.
    ucp_memh_pack_params_field: u64 {
        UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0,
    }
    /// Flags of `ucp_memh_pack`. Exporting is not supported.
    ucp_memh_pack_flags: u64 {
        UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0,
    }
    /// The class in a datatype's low bits. Strided types are not supported.
    ucp_dt_type: u64 {
        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_STRIDED = 1,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_SGL = 4,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }
    /// Fields of `ucp_dt_local_sgl_t`.
    ucp_dt_local_sgl_field: u64 {
        UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
        UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
        UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
        UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
        UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4,
    }
    /// Fields of `ucp_dt_remote_sgl_t`.
    ucp_dt_remote_sgl_field: u64 {
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
        UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
        UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2,
    }
    /// Fields of `ucp_device_mem_list_elem_t`.
    ucp_device_mem_list_elem_field: u64 {
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_MEMH = 1 << 0,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_RKEY = 1 << 1,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_LOCAL_ADDR = 1 << 2,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_REMOTE_ADDR = 1 << 3,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_LENGTH = 1 << 4,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_EP = 1 << 5,
    }
    /// Fields of `ucp_device_mem_list_params_t`.
    ucp_device_mem_list_params_field: u64 {
        UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENTS = 1 << 0,
        UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENT_SIZE = 1 << 1,
        UCP_DEVICE_MEM_LIST_PARAMS_FIELD_NUM_ELEMENTS = 1 << 2,
        UCP_DEVICE_MEM_LIST_PARAMS_FIELD_WORKER = 1 << 3,
    }
    /// Fields of `ucp_device_counter_params_t`.
    ucp_device_counter_params_field: u64 {
        UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE = 1 << 0,
        UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH = 1 << 1,
    }
    /// Fields of `ucp_datatype_attr_t`.
    ucp_datatype_attr_field: u64 {
        UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
        UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
        UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2,
    }
    /// Fields and flags of `ucp_request_param_t`.
    ucp_op_attr_t: u32 {
        UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
        UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
        UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
        UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
        UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
        UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19,
    }
    /// Fields of `ucp_request_attr_t`.
    ucp_req_attr_field: u64 {
        UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
        UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
        UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
        UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3,
    }
    /// Flags of a stream receive.
    ucp_stream_recv_flags_t: u32 {
        UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0,
    }
    /// Fields of `ucp_am_handler_param_t`.
    ucp_am_handler_param_field: u64 {
        UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
        UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
        UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
        UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
    }
    /// Flags of a handler. Messages always arrive whole.
    ucp_am_cb_flags: u32 {
        UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
        UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
    }
    /// Flags of an active message. The header is always copied.
    ucp_send_am_flags: u32 {
        UCP_AM_SEND_FLAG_REPLY = 1 << 0,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
        UCP_AM_SEND_REPLY = 1 << 0,
    }
    /// What a `ucp_am_callback_t` is told.
    ucp_cb_param_flags: u32 {
        UCP_CB_PARAM_FLAG_DATA = 1 << 0,
    }
    /// What a `ucp_am_recv_callback_t` is told.
    ucp_am_recv_attr_t: u64 {
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
    }
    /// Operations of `ucp_atomic_op_nbx`.
    ucp_atomic_op_t: u32 {
        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_OP_LAST = 6,
    }
    /// Operations of `ucp_atomic_post`.
    ucp_atomic_post_op_t: u32 {
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
        UCP_ATOMIC_POST_OP_LAST = 4,
    }
    /// Operations of `ucp_atomic_fetch_nb`.
    ucp_atomic_fetch_op_t: u32 {
        UCP_ATOMIC_FETCH_OP_FADD = 0,
        UCP_ATOMIC_FETCH_OP_SWAP = 1,
        UCP_ATOMIC_FETCH_OP_CSWAP = 2,
        UCP_ATOMIC_FETCH_OP_FAND = 3,
        UCP_ATOMIC_FETCH_OP_FOR = 4,
        UCP_ATOMIC_FETCH_OP_FXOR = 5,
        UCP_ATOMIC_FETCH_OP_LAST = 6,
    }
}
