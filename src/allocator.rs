//! The allocator of the binary and of the Python package. The library leaves that to its host.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc keeps freed memory for a second, and a view's first load under a limit of 128M then
/// peaks up to 140 MiB higher. Returning it sooner slows a plain scan by a fifth.
#[expect(unsafe_code, reason = "no safe call sets an option")]
pub fn return_freed_memory_soon() {
    /// `mi_option_purge_delay` in `mimalloc.h`, which the bindings do not name.
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    const MILLISECONDS: std::ffi::c_long = 10;
    // SAFETY: it stores one number, and the command calls it before it starts a thread.
    unsafe { libmimalloc_sys::mi_option_set_default(PURGE_DELAY, MILLISECONDS) }
}
