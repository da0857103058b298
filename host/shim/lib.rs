//! What `ferrib run` preloads into a program, to stand between rdma-core and the kernel.
//!
//! | Module | Job |
//! |---|---|
//! | `files` | The device files, and the C library's functions that use them |
//! | `call` | One system call on such a file, as the owner answers it |
//! | `reserve` | Two descriptors for a call, when the program has used up all others |
//! | `mappings`, `heap` | Tell the owner of registered memory that is about to go |
//! | `datapath`, `doorbells` | Tells the owner of posts and polls, where doorbells cannot reach the adapter |
//! | `paths` | Leads the paths of RDMA devices to the owner's directory |
//! | `network` | What programs learn of the network from the kernel |
//! | `exec` | Keeps the library in a program's children |
//! | `umad` | libibumad's functions |
//! | `sys`, `errno` | The C library, since this crate can have no dependencies |
//!
//! Every exported function trusts its pointers as its manual describes them.

/// The definition of a C function that this library hides, as a pointer of the given type.
macro_rules! next {
    ($name:ident: $type:ty) => {{
        static FOUND: std::sync::atomic::AtomicPtr<std::ffi::c_void> =
            std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
        let found = $crate::sys::next(&FOUND, concat!(stringify!($name), "\0"));
        std::mem::transmute::<*mut std::ffi::c_void, $type>(found)
    }};
}

mod call;
mod datapath;
#[allow(dead_code, reason = "the owner uses the rest")]
mod doorbells;
mod errno;
mod exec;
mod files;
mod heap;
mod mappings;
mod network;
mod paths;
#[path = "../src/protocol.rs"]
#[allow(dead_code, reason = "the owner uses the rest")]
mod protocol;
mod reserve;
mod sys;
mod umad;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    heap::next_free();
    mappings::look_up_functions();
    exec::note_own_path();
    sys::note_owners_directory();
}
