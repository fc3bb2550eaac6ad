//! The library's version, and contexts.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ucs::{Error, Settings, Status};

use crate::{
    abi::*,
    config::ucp_config_t,
    convert::{self, Name},
    place, request,
    status::{call, required, unsupported},
    worker::Shape,
};

/// Numbers the contexts of this process.
static MADE: AtomicU64 = AtomicU64::new(0);

pub struct Context {
    pub inner: ucp::Context,
    pub requests: Shape,
    pub name: Name,
    pub tag_sender_mask: Option<u64>,
}

impl Object for ucp_context {
    type Rust = Context;
}

/// Settings that leave no transport, as a misspelt `UCX_TLS` does, are a lack of devices to UCX.
fn as_in_ucx(error: Error) -> Error {
    match error.status() {
        Status::InvalidSetting => Error::new(Status::NoDevice, error.to_string()),
        _ => error,
    }
}

/// Gives the newest release of UCX whose programs this library serves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_version(
    major_version: *mut c_uint,
    minor_version: *mut c_uint,
    release_number: *mut c_uint,
) {
    // SAFETY: by the contract.
    unsafe { (*major_version, *minor_version, *release_number) = (1, 22, 0) }
}

/// The same as text.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

/// Tells facts about the library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        answer!(attr.max_thread_level, UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_MULTI)
    };
    UCS_OK
}

/// Makes a context, from the environment if `config` is NULL. Programs call it as `ucp_init`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_init_version(
    api_major_version: c_uint,
    api_minor_version: c_uint,
    params: *const ucp_params_t,
    config: *const ucp_config_t,
    context_p: *mut ucp_context_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_init", || unsafe {
        if api_major_version != 1 {
            return Err(unsupported(&format!("UCX {api_major_version}.{api_minor_version}")));
        }
        required(flagged!(params.features, UCP_PARAM_FIELD_FEATURES), "features")?;
        let requests = Shape::new(
            request::HEADER,
            flagged!(params.request_size, UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            flagged!(params.request_init, UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            flagged!(params.request_cleanup, UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        )?;
        let mut settings =
            config.as_ref().map_or_else(Settings::from_env, |it| Ok(it.settings.clone()))?;
        let estimate = flagged!(params.estimated_num_eps, UCP_PARAM_FIELD_ESTIMATED_NUM_EPS);
        settings.num_eps = settings.num_eps.or(estimate);
        let inner = ucp::Context::new(ucp::Config::new(settings)).map_err(as_in_ucx)?;
        crate::libucs::publish_log_level();
        let unique = format!("ucp_context_{}", MADE.fetch_add(1, Relaxed));
        let name = convert::name(flagged!(params.name, UCP_PARAM_FIELD_NAME), &unique);
        let tag_sender_mask = flagged!(params.tag_sender_mask, UCP_PARAM_FIELD_TAG_SENDER_MASK);
        context_p.write(Handle::new(Context { inner, requests, name, tag_sender_mask }));
        Ok(())
    })
}

/// Frees a context. Its devices close with the last of its workers and mappings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_cleanup(context: ucp_context_h) {
    // SAFETY: by the contract, this is the handle's last use.
    drop(unsafe { context.take() });
}

/// Tells facts about a context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_context_query(
    context: ucp_context_h,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_context_query", || unsafe {
        answer!(attr.device_counter_size, UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, size_of::<u64>());
        answer!(attr.request_size, UCP_ATTR_FIELD_REQUEST_SIZE, request::HEADER);
        answer!(attr.thread_mode, UCP_ATTR_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI);
        let kinds = || context.inner.memory_kinds().into_iter();
        let bit = |kind| 1_u64 << place::type_of(kind);
        answer!(attr.memory_types, UCP_ATTR_FIELD_MEMORY_TYPES, kinds().map(bit).sum());
        answer!(attr.name, UCP_ATTR_FIELD_NAME, context.name);
        Ok(())
    })
}
