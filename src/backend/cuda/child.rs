//! Starts this same code in another process, whether it lies in the program or in a library such as Python's module.

use std::fs::File;
use std::process::Command;

use anyhow::Result;

/// The command is good for as long as the file stays open. The child enters this code only through `.init_array`.
#[cfg(target_os = "linux")]
pub fn command() -> Result<(Command, Option<File>)> {
    use std::ffi::{CStr, OsStr};
    use std::os::fd::AsRawFd;
    use std::os::unix::ffi::OsStrExt;
    use std::{env, mem, process};

    // This name is of the running program, even if its file has been replaced since.
    let mut child = Command::new("/proc/self/exe");
    // SAFETY: `dladdr` only fills the struct, which is plain data, and both addresses lie in loaded objects.
    let [program, own] = unsafe {
        [libc::getauxval(libc::AT_PHDR) as *const libc::c_void, command as *const _].map(|address| {
            let mut object: libc::Dl_info = mem::zeroed();
            libc::dladdr(address, &mut object);
            object
        })
    };
    if own.dli_fbase == program.dli_fbase {
        return Ok((child, None));
    }
    // SAFETY: the loader keeps the name for as long as this code is loaded.
    let library = File::open(OsStr::from_bytes(unsafe { CStr::from_ptr(own.dli_fname) }.to_bytes()))?;
    // LD_PRELOAD would split the library's own path at a space or a colon.
    let others = env::var("LD_PRELOAD").unwrap_or_default();
    child.env("LD_PRELOAD", format!("{others} /proc/{}/fd/{}", process::id(), library.as_raw_fd()));
    Ok((child, Some(library)))
}

#[cfg(not(target_os = "linux"))]
pub fn command() -> Result<(Command, Option<File>)> {
    anyhow::bail!("CUDA is supported on Linux")
}
