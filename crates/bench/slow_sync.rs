//! An `LD_PRELOAD` library that adds 5 ms to each `fsync` and `fdatasync`.

use std::ffi::{CStr, c_char, c_int, c_void};

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> extern "C" fn(c_int) -> c_int;
}

/// Sleeps, and then calls the C library's function `function_name`.
fn call_after_delay(function_name: &CStr, descriptor: c_int) -> c_int {
    const RTLD_NEXT: *mut c_void = usize::MAX as _;
    std::thread::sleep(std::time::Duration::from_millis(5));
    // SAFETY: the C library defines `fsync` and `fdatasync` with this signature.
    unsafe { dlsym(RTLD_NEXT, function_name.as_ptr())(descriptor) }
}

#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    call_after_delay(c"fsync", descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    call_after_delay(c"fdatasync", descriptor)
}
