//! The list of transports, and their settings.
#![allow(unsafe_code)]

use std::{path::PathBuf, ptr, sync::Arc};

use ucs::{Result, Settings};
use uct::Component;

use super::abi::*;
use crate::{
    abi::*,
    convert::{allocated, string, write_string},
    status::{call, invalid},
};

/// A handle outlasts its list and is never released. So it is only a number, counted from 1.
pub fn transport(component: uct_component_h) -> Result<Arc<dyn Component>> {
    let index = component.to_c().addr().wrapping_sub(1);
    let found = uct::components().into_iter().nth(index);
    found.ok_or_else(|| invalid("the component is not one that uct_query_components gave"))
}

/// As much of `name` as fits in an array, with its terminator.
pub fn array<const N: usize>(name: &str) -> [c_char; N] {
    let mut array = [0; N];
    // SAFETY: the size is the array's.
    unsafe { write_string(name, array.as_mut_ptr(), N) };
    array
}

/// Hands C an array that `free` releases.
///
/// # Safety
/// Both pointers can be written.
pub unsafe fn give<T>(items: Vec<T>, array_p: *mut *mut T, count_p: *mut c_uint) -> Result<()> {
    let array = allocated(&[], size_of_val(&*items).max(1))?.cast::<T>();
    // SAFETY: the array has room for all, and the caller vouches for the rest.
    unsafe {
        count_p.write(items.len() as c_uint);
        items.into_iter().enumerate().for_each(|(index, item)| array.add(index).write(item));
        array_p.write(array);
    }
    Ok(())
}

/// The settings behind either kind of configuration, or for NULL those of the environment.
///
/// # Safety
/// `config` is null, or came from `read`.
pub unsafe fn settings<T>(config: *const T) -> Result<Settings> {
    // SAFETY: passed on from the caller.
    unsafe { config.cast::<Settings>().as_ref() }.cloned().map_or_else(Settings::from_env, Ok)
}

/// # Safety
/// Both are null or C strings.
unsafe fn read<T>(env_prefix: *const c_char, filename: *const c_char) -> Result<*mut T> {
    // SAFETY: passed on from the caller.
    let (prefix, file) = unsafe { (string(env_prefix), string(filename).map(PathBuf::from)) };
    let settings = Settings::read_with(prefix.as_deref(), file.as_deref())?;
    Ok(Box::into_raw(Box::new(settings)).cast())
}

/// Lists the transports that are built in, whether or not this host has a device for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_query_components(
    components_p: *mut *mut uct_component_h,
    num_components_p: *mut c_uint,
) -> ucs_status_t {
    let handle = |number| Handle::from_c(ptr::without_provenance_mut(number));
    let handles = (1..=uct::components().len()).map(handle).collect();
    // SAFETY: by the contract.
    call("uct_query_components", || unsafe { give(handles, components_p, num_components_p) })
}

/// Frees that list. Its handles stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_release_component_list(components: *mut uct_component_h) {
    // SAFETY: `give` allocated it.
    unsafe { libc::free(components.cast()) }
}

/// Tells facts about a component. Each has one memory domain, of its own name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_component_query(
    component: uct_component_h,
    attr: *mut uct_component_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("uct_component_query", || unsafe {
        let name = transport(component)?.name();
        answer!(attr.name, UCT_COMPONENT_ATTR_FIELD_NAME, array(name));
        answer!(attr.md_resource_count, UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT, 1);
        answer!(attr.flags, UCT_COMPONENT_ATTR_FIELD_FLAGS, 0);
        if let Some(room) = flagged!(attr.md_resources, UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES) {
            room.write(uct_md_resource_desc_t { md_name: array(name) });
        }
        Ok(())
    })
}

/// Reads the settings for a memory domain, as `ucp_config_read` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_config_read(
    component: uct_component_h,
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut uct_md_config_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("uct_md_config_read", || unsafe {
        transport(component)?;
        config_p.write(read(env_prefix, filename)?);
        Ok(())
    })
}

/// Reads those for an interface.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_iface_config_read(
    md: uct_md_h,
    tl_name: *const c_char,
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut uct_iface_config_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("uct_md_iface_config_read", || unsafe {
        md.serves(string(tl_name))?;
        config_p.write(read(env_prefix, filename)?);
        Ok(())
    })
}

/// Frees either. What was opened with them keeps its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_config_release(config: *mut c_void) {
    if !config.is_null() {
        // SAFETY: `read` made it from a box.
        drop(unsafe { Box::from_raw(config.cast::<Settings>()) });
    }
}
