//! The structures and callbacks of the ABI.

pub use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

pub use libc::{FILE, sockaddr, sockaddr_storage, socklen_t, ssize_t};

use super::*;

/// NULL for success, a negative status for a failure, or a request.
pub type ucs_status_ptr_t = *mut c_void;
/// The tag of a message.
pub type ucp_tag_t = u64;
/// How a buffer is laid out: contiguous, a list of pieces, or generic.
pub type ucp_datatype_t = u64;
/// One word of a set of processors.
pub type ucs_cpu_mask_t = c_ulong;

/// The packed address of a worker.
pub struct ucp_address_t;

/// Sets up the caller's bytes of a request, once in their life.
pub type ucp_request_init_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;
/// Undoes that when the worker is destroyed.
pub type ucp_request_cleanup_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;
/// An operation has ended.
pub type ucp_send_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t)>;
/// An operation has ended.
pub type ucp_send_nbx_callback_t = Option<
    unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, user_data: *mut c_void),
>;
/// A tag receive has ended.
pub type ucp_tag_recv_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        info: *mut ucp_tag_recv_info_t,
    ),
>;
/// A tag receive has ended.
pub type ucp_tag_recv_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        info: *const ucp_tag_recv_info_t,
        user_data: *mut c_void,
    ),
>;
/// A stream receive has ended.
pub type ucp_stream_recv_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, length: usize)>;
/// A stream receive has ended.
pub type ucp_stream_recv_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut c_void,
    ),
>;
/// The payload of an active message has been received.
pub type ucp_am_recv_data_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut c_void,
    ),
>;
/// An endpoint has failed. It must still be closed.
pub type ucp_err_handler_cb_t =
    Option<unsafe extern "C" fn(arg: *mut c_void, ep: ucp_ep_h, status: ucs_status_t)>;
/// A client has been accepted.
pub type ucp_listener_accept_callback_t =
    Option<unsafe extern "C" fn(ep: ucp_ep_h, arg: *mut c_void)>;
/// A client waits for `ucp_ep_create` or `ucp_listener_reject`.
pub type ucp_listener_conn_callback_t =
    Option<unsafe extern "C" fn(conn_request: ucp_conn_request_h, arg: *mut c_void)>;
/// An active message has arrived.
pub type ucp_am_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        data: *mut c_void,
        length: usize,
        reply_ep: ucp_ep_h,
        flags: c_uint,
    ) -> ucs_status_t,
>;
/// An active message has arrived.
pub type ucp_am_recv_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        header: *const c_void,
        header_length: usize,
        data: *mut c_void,
        length: usize,
        param: *const ucp_am_recv_param_t,
    ) -> ucs_status_t,
>;

/// A socket address.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_sock_addr_t {
    pub addr: *const sockaddr,
    pub addrlen: socklen_t,
}

/// A set of processors.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_cpu_set_t {
    pub ucs_bits: [ucs_cpu_mask_t; 16],
}

/// What a context is made from.
#[repr(C)]
pub struct ucp_params_t {
    pub field_mask: u64,
    pub features: u64,
    pub request_size: usize,
    pub request_init: ucp_request_init_callback_t,
    pub request_cleanup: ucp_request_cleanup_callback_t,
    pub tag_sender_mask: u64,
    pub mt_workers_shared: c_int,
    pub estimated_num_eps: usize,
    pub estimated_num_ppn: usize,
    pub name: *const c_char,
    pub node_local_id: usize,
}

/// Facts about the library.
#[repr(C)]
pub struct ucp_lib_attr_t {
    pub field_mask: u64,
    pub max_thread_level: ucs_thread_mode_t,
}

/// Facts about a context. `request_size` is the room needed before a caller's own request.
#[repr(C)]
pub struct ucp_context_attr_t {
    pub field_mask: u64,
    pub request_size: usize,
    pub thread_mode: ucs_thread_mode_t,
    pub memory_types: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub device_counter_size: usize,
}

/// What a worker is made from.
#[repr(C)]
pub struct ucp_worker_params_t {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    pub cpu_mask: ucs_cpu_set_t,
    pub events: c_uint,
    pub user_data: *mut c_void,
    pub event_fd: c_int,
    pub flags: u64,
    pub name: *const c_char,
    pub am_alignment: usize,
    pub client_id: u64,
}

/// Facts about a worker.
#[repr(C)]
pub struct ucp_worker_attr_t {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    pub address_flags: u32,
    pub address: *mut ucp_address_t,
    pub address_length: usize,
    pub max_am_header: usize,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub max_debug_string: usize,
}

/// Facts about a worker's address.
#[repr(C)]
pub struct ucp_worker_address_attr_t {
    pub field_mask: u64,
    pub worker_uid: u64,
}

/// What to call when an endpoint fails.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_err_handler_t {
    pub cb: ucp_err_handler_cb_t,
    pub arg: *mut c_void,
}

/// What an endpoint is made from.
#[repr(C)]
pub struct ucp_ep_params_t {
    pub field_mask: u64,
    pub address: *const ucp_address_t,
    pub err_mode: ucp_err_handling_mode_t,
    pub err_handler: ucp_err_handler_t,
    pub user_data: *mut c_void,
    pub flags: c_uint,
    pub sockaddr: ucs_sock_addr_t,
    pub conn_request: ucp_conn_request_h,
    pub name: *const c_char,
    pub local_sockaddr: ucs_sock_addr_t,
}

/// One lane of an endpoint.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_transport_entry_t {
    pub transport_name: *const c_char,
    pub device_name: *const c_char,
}

/// Room for an endpoint's lanes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_transports_t {
    pub entries: *mut ucp_transport_entry_t,
    pub num_entries: c_uint,
    pub entry_size: usize,
}

/// Facts about an endpoint.
#[repr(C)]
pub struct ucp_ep_attr_t {
    pub field_mask: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub local_sockaddr: sockaddr_storage,
    pub remote_sockaddr: sockaddr_storage,
    pub transports: ucp_transports_t,
    pub user_data: *mut c_void,
}

/// The message whose time is to be estimated.
#[repr(C)]
pub struct ucp_ep_evaluate_perf_param_t {
    pub field_mask: u64,
    pub message_size: usize,
}

/// An estimate, in seconds.
#[repr(C)]
pub struct ucp_ep_evaluate_perf_attr_t {
    pub field_mask: u64,
    pub estimated_time: f64,
}

/// What to call with each accepted client.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_accept_handler_t {
    pub cb: ucp_listener_accept_callback_t,
    pub arg: *mut c_void,
}

/// What to call with each client that waits for a verdict.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_conn_handler_t {
    pub cb: ucp_listener_conn_callback_t,
    pub arg: *mut c_void,
}

/// What a listener is made from.
#[repr(C)]
pub struct ucp_listener_params_t {
    pub field_mask: u64,
    pub sockaddr: ucs_sock_addr_t,
    pub accept_handler: ucp_listener_accept_handler_t,
    pub conn_handler: ucp_listener_conn_handler_t,
}

/// Facts about a listener.
#[repr(C)]
pub struct ucp_listener_attr_t {
    pub field_mask: u64,
    pub sockaddr: sockaddr_storage,
}

/// Facts about a waiting client.
#[repr(C)]
pub struct ucp_conn_request_attr_t {
    pub field_mask: u64,
    pub client_address: sockaddr_storage,
    pub client_id: u64,
}

/// An endpoint with stream bytes to read.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_stream_poll_ep_t {
    pub ep: ucp_ep_h,
    pub user_data: *mut c_void,
    pub flags: c_uint,
    pub reserved: [u8; 16],
}

/// Memory to map or to allocate. An `exported_memh_buffer` is refused.
#[repr(C)]
pub struct ucp_mem_map_params_t {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub flags: c_uint,
    pub prot: c_uint,
    pub memory_type: ucs_memory_type_t,
    pub exported_memh_buffer: *const c_void,
}

/// Facts about mapped memory.
#[repr(C)]
pub struct ucp_mem_attr_t {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub mem_type: ucs_memory_type_t,
}

/// Advice about a part of mapped memory.
#[repr(C)]
pub struct ucp_mem_advise_params_t {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub advice: ucp_mem_advice_t,
}

/// How to pack a key.
#[repr(C)]
pub struct ucp_memh_pack_params_t {
    pub field_mask: u64,
    pub flags: u64,
}

/// Has no fields yet.
#[repr(C)]
pub struct ucp_memh_buffer_release_params_t {
    pub field_mask: u64,
}

/// Has no fields yet.
#[repr(C)]
pub struct ucp_rkey_compare_params_t {
    pub field_mask: u64,
}

/// One piece of a list of buffers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_dt_iov_t {
    pub buffer: *mut c_void,
    pub length: usize,
}

/// The functions of a generic datatype.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_generic_dt_ops_t {
    pub start_pack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *const c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    pub start_unpack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *mut c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    pub packed_size: Option<unsafe extern "C" fn(state: *mut c_void) -> usize>,
    pub pack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            dest: *mut c_void,
            max_length: usize,
        ) -> usize,
    >,
    pub unpack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            src: *const c_void,
            length: usize,
        ) -> ucs_status_t,
    >,
    pub finish: Option<unsafe extern "C" fn(state: *mut c_void)>,
}

/// Facts about a datatype.
#[repr(C)]
pub struct ucp_datatype_attr_t {
    pub field_mask: u64,
    pub packed_size: usize,
    pub buffer: *const c_void,
    pub count: usize,
}

/// The sender's tag and the length of its message.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_tag_recv_info_t {
    pub sender_tag: ucp_tag_t,
    pub length: usize,
}

/// The callback of an operation.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ucp_request_callback_t {
    pub send: ucp_send_nbx_callback_t,
    pub recv: ucp_tag_recv_nbx_callback_t,
    pub recv_stream: ucp_stream_recv_nbx_callback_t,
    pub recv_am: ucp_am_recv_data_nbx_callback_t,
}

/// Where a receive that ends within its call puts what it learnt.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ucp_request_recv_info_t {
    pub length: *mut usize,
    pub tag_info: *mut ucp_tag_recv_info_t,
}

/// The options of an operation.
#[repr(C)]
pub struct ucp_request_param_t {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub request: *mut c_void,
    pub cb: ucp_request_callback_t,
    pub datatype: ucp_datatype_t,
    pub user_data: *mut c_void,
    pub reply_buffer: *mut c_void,
    pub memory_type: ucs_memory_type_t,
    pub recv_info: ucp_request_recv_info_t,
    pub memh: ucp_mem_h,
    pub remote_datatype: ucp_datatype_t,
    pub remote: *const c_void,
    pub remote_count: usize,
}

/// The local pieces of a scattered put or get. A piece cannot be repeated, so any count is 1.
#[repr(C)]
pub struct ucp_dt_local_sgl_t {
    pub field_mask: u64,
    pub buffers: *const *mut c_void,
    pub lengths: *const usize,
    pub memhs: *const ucp_mem_h,
    pub counts: *const usize,
    pub strides: *const usize,
}

/// Their places at the peer, in the same order and with the same lengths.
#[repr(C)]
pub struct ucp_dt_remote_sgl_t {
    pub field_mask: u64,
    pub remote_addrs: *const u64,
    pub lengths: *const usize,
    pub rkeys: *const ucp_rkey_h,
}

/// A list of local memory for a GPU's kernels.
pub type ucp_device_local_mem_list_h = *mut ucp_device_local_mem_list_t;
/// A list of peers' memory for a GPU's kernels.
pub type ucp_device_remote_mem_list_h = *mut ucp_device_remote_mem_list_t;
/// What such a handle points to.
pub struct ucp_device_local_mem_list_t;
/// What such a handle points to.
pub struct ucp_device_remote_mem_list_t;

/// One entry of such a list.
#[repr(C)]
pub struct ucp_device_mem_list_elem_t {
    pub field_mask: u64,
    pub memh: ucp_mem_h,
    pub local_addr: *mut c_void,
    pub length: usize,
    pub remote_addr: u64,
    pub rkey: ucp_rkey_h,
    pub ep: ucp_ep_h,
}

/// What such a list is made from.
#[repr(C)]
pub struct ucp_device_mem_list_params_t {
    pub field_mask: u64,
    pub element_size: usize,
    pub num_elements: usize,
    pub worker: ucp_worker_h,
    pub elements: *const ucp_device_mem_list_elem_t,
}

/// Where a counter lies.
#[repr(C)]
pub struct ucp_device_counter_params_t {
    pub field_mask: u64,
    pub mem_type: ucs_memory_type_t,
    pub memh: ucp_mem_h,
}

/// Facts about a request.
#[repr(C)]
pub struct ucp_request_attr_t {
    pub field_mask: u64,
    pub debug_string: *mut c_char,
    pub debug_string_size: usize,
    pub status: ucs_status_t,
    pub mem_type: ucs_memory_type_t,
}

/// A handler of active messages.
#[repr(C)]
pub struct ucp_am_handler_param_t {
    pub field_mask: u64,
    pub id: c_uint,
    pub flags: u32,
    pub cb: ucp_am_recv_callback_t,
    pub arg: *mut c_void,
}

/// What comes with an active message.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_am_recv_param_t {
    pub recv_attr: u64,
    pub reply_ep: ucp_ep_h,
}
