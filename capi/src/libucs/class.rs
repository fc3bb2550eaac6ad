//! Classes: objects whose constructors and destructors are chained by a program's macros.
#![allow(unsafe_code, non_upper_case_globals)]

use std::iter;

use crate::abi::*;

/// `ucs_class_t`.
#[repr(C)]
struct Class {
    name: *const c_char,
    size: usize,
    superclass: Option<&'static Class>,
    /// The constructor, whose further arguments differ from class to class.
    init: extern "C" fn(*mut c_void) -> ucs_status_t,
    cleanup: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: a class is constant.
unsafe impl Sync for Class {}

/// The root of all classes. Its objects are empty.
#[unsafe(no_mangle)]
static void_class: Class = Class {
    name: c"void".as_ptr(),
    size: 0,
    superclass: None,
    init: void_init,
    cleanup: void_cleanup,
};

#[unsafe(no_mangle)]
extern "C" fn void_init(_object: *mut c_void) -> ucs_status_t {
    UCS_OK
}

extern "C" fn void_cleanup(_object: *mut c_void) {}

/// Runs the destructors, the most derived first. After a constructor has failed, `built` counts the
/// classes from the root on whose constructors have finished. Otherwise it is negative.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_class_call_cleanup_chain(
    class: &Class,
    object: *mut c_void,
    built: c_int,
) {
    let chain = || iter::successors(Some(class), |class| class.superclass);
    let unbuilt = usize::try_from(built).map_or(0, |built| chain().count().saturating_sub(built));
    // SAFETY: by the contract.
    chain().skip(unbuilt).for_each(|class| unsafe { (class.cleanup)(object) });
}

#[unsafe(no_mangle)]
extern "C" fn ucs_class_malloc(class: &Class) -> *mut c_void {
    // SAFETY: any size may be asked for.
    unsafe { libc::malloc(class.size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_class_free(object: *mut c_void) {
    // SAFETY: by the contract.
    unsafe { libc::free(object) }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_class_check_new_func_result(status: ucs_status_t, object: *mut c_void) {
    if status != UCS_OK && !object.is_null() {
        say!(Error, "a constructor of the program failed, yet gave the object {object:p}");
    }
}
