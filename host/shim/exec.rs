//! Keeps this library in a program's children, when it gives them an `LD_PRELOAD` of their own.
//!
//! Nothing here allocates, since the caller may be the child of a `vfork`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null;

use crate::{protocol, sys};

type Text = *const c_char;
/// Texts, and then a null.
type List = *const Text;

const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// A larger environment, or a longer `LD_PRELOAD`, is passed on as it is.
const MAX_VARIABLES: usize = 1024;
const MAX_PRELOAD: usize = 4096;

unsafe extern "C" {
    static environ: List;
}

/// Loading fills this in, since the child of a threaded program must not ask the loader.
static OWN_PATH: std::sync::OnceLock<&'static [u8]> = std::sync::OnceLock::new();

pub fn note_own_path() {
    if let Some(path) = sys::object_path(note_own_path as *const c_void) {
        // SAFETY: the loader keeps the path, a C string, for as long as the library is loaded.
        _ = OWN_PATH.set(unsafe { CStr::from_ptr(path) }.to_bytes());
    }
}

/// Calls `start` with `environment`, or with a copy that preloads this library first.
///
/// # Safety
///
/// `environment` is null or a list of C strings.
unsafe fn preloading(environment: List, start: impl Fn(List) -> c_int) -> c_int {
    // SAFETY: the list is read up to its null, and holds C strings.
    let variable = |at| unsafe {
        let text = environment.as_ref().and_then(|_| (*environment.add(at)).as_ref())?;
        Some(CStr::from_ptr(text).to_bytes())
    };
    let variables = || (0..).map_while(variable);
    let has_owner = variables().any(|it| {
        it.strip_prefix(protocol::DIRECTORY.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
    });
    let others = variables().find_map(|it| it.strip_prefix(PRELOAD)).unwrap_or_default();
    let is_lost = |own: &&&[u8]| !others.split(|byte| b": ".contains(byte)).any(|it| it == **own);
    let Some(own) = OWN_PATH.get().filter(|_| has_owner).filter(is_lost) else {
        return start(environment);
    };
    let Some(preload) = sys::join::<MAX_PRELOAD>(&[PRELOAD, own, b":", others]) else {
        return start(environment);
    };
    let mut copy: [Text; MAX_VARIABLES] = [null(); _];
    let kept = variables().filter(|it| !it.starts_with(PRELOAD)).map(|it| it.as_ptr().cast());
    copy.iter_mut()
        .zip([preload.as_ptr().cast()].into_iter().chain(kept))
        .for_each(|(to, it)| *to = it);
    start(if copy[MAX_VARIABLES - 1].is_null() { copy.as_ptr() } else { environment })
}

/// Defines functions that do what the C library's do, with that environment.
macro_rules! preloading {
    ($([$($name:ident),+] $arguments:tt;)*) => { $($(preloading!(@one $name $arguments);)+)* };
    (@one $name:ident ($($argument:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type,)* environment: List) -> c_int {
            // SAFETY: that is the function's type, and the other arguments are its caller's.
            unsafe {
                let next = next!($name: unsafe extern "C" fn($($type,)* List) -> c_int);
                preloading(environment, |environment| next($($argument,)* environment))
            }
        }
    };
}

preloading! {
    [execve, execvpe] (path: Text, arguments: List);
    [posix_spawn, posix_spawnp] (pid: *mut c_int, path: Text, actions: List, how: List, arguments: List);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: Text, arguments: List) -> c_int {
    // SAFETY: this is how the two functions are related.
    unsafe { execve(path, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: Text, arguments: List) -> c_int {
    // SAFETY: this is how the two functions are related.
    unsafe { execvpe(name, arguments, environ) }
}
