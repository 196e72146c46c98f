//! Linux's default device, which leads to PipeWire or PulseAudio where they run. ALSA's library is loaded when it is
//! first needed, so neither building nor starting the program depends on it.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void},
    io, ptr,
};

use libloading::Library;

use crate::writer::to_16_bits;

const PLAYBACK: c_int = 0;
const SIGNED_16: c_int = if cfg!(target_endian = "little") { 2 } else { 3 };
const INTERLEAVED_WRITES: c_int = 3;
/// Sound starts when this much is written: one frame of a codec.
const BUFFER_MICROSECONDS: c_uint = 80_000;

type Pcm = *mut c_void;
type Logger = extern "C" fn(*const c_char, c_int, *const c_char, c_int, *const c_char, *mut c_void);

extern "C" fn log_nothing(_: *const c_char, _: c_int, _: *const c_char, _: c_int, _: *const c_char, _: *mut c_void) {}

/// As `alsa/pcm.h` and `alsa/error.h` declare them.
struct Functions {
    open: unsafe extern "C" fn(*mut Pcm, *const c_char, c_int, c_int) -> c_int,
    set_params: unsafe extern "C" fn(Pcm, c_int, c_int, c_uint, c_uint, c_int, c_uint) -> c_int,
    write: unsafe extern "C" fn(Pcm, *const i16, c_ulong) -> c_long,
    recover: unsafe extern "C" fn(Pcm, c_int, c_int) -> c_int,
    drain: unsafe extern "C" fn(Pcm) -> c_int,
    close: unsafe extern "C" fn(Pcm) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    set_thread_logger: unsafe extern "C" fn(Logger) -> Option<Logger>,
}

impl Functions {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: The library's initialisers have no preconditions, and each type is that of its header. It is never
        // unloaded, so the pointers stay valid.
        unsafe {
            let library = Box::leak(Box::new(Library::new("libasound.so.2")?));
            Ok(Self {
                open: *library.get("snd_pcm_open")?,
                set_params: *library.get("snd_pcm_set_params")?,
                write: *library.get("snd_pcm_writei")?,
                recover: *library.get("snd_pcm_recover")?,
                drain: *library.get("snd_pcm_drain")?,
                close: *library.get("snd_pcm_close")?,
                describe: *library.get("snd_strerror")?,
                set_thread_logger: *library.get("snd_lib_error_set_local")?,
            })
        }
    }

    fn check(&self, what: &str, status: c_int) -> io::Result<()> {
        if status >= 0 {
            return Ok(());
        }
        // SAFETY: For any number, it returns a terminated string that outlives this call.
        let cause = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(io::Error::other(format!("{what} (ALSA: {})", cause.to_string_lossy())))
    }
}

pub(super) struct Device {
    alsa: Functions,
    /// Open until the drop.
    pcm: Pcm,
    rate: u32,
}

impl Device {
    pub fn open(rate: u32) -> io::Result<Self> {
        let alsa = Functions::load().map_err(|_| io::Error::other("ALSA's libasound.so.2 is not installed"))?;
        let mut pcm = ptr::null_mut();
        // SAFETY: The logger reads none of its arguments, the name is terminated, and `pcm` is a place for a handle.
        let status = unsafe {
            (alsa.set_thread_logger)(log_nothing);
            (alsa.open)(&mut pcm, c"default".as_ptr(), PLAYBACK, 0)
        };
        alsa.check("there is no sound device", status)?;
        let (device, channels, may_resample) = (Self { alsa, pcm, rate }, 1, 1);
        // SAFETY: The handle is open.
        let status = unsafe {
            (device.alsa.set_params)(
                pcm,
                SIGNED_16,
                INTERLEAVED_WRITES,
                channels,
                rate,
                may_resample,
                BUFFER_MICROSECONDS,
            )
        };
        device.alsa.check("the sound device does not take mono audio at this rate", status)?;
        Ok(device)
    }

    pub fn rate(&self) -> u32 {
        self.rate
    }

    pub fn play(&mut self, samples: &[f32]) -> io::Result<()> {
        let samples = to_16_bits(samples);
        let mut rest = samples.as_slice();
        while !rest.is_empty() {
            // SAFETY: The handle is open, and takes frames of one `i16`.
            let written = unsafe { (self.alsa.write)(self.pcm, rest.as_ptr(), rest.len() as c_ulong) };
            match usize::try_from(written) {
                Ok(written) => rest = &rest[written..],
                Err(_) => {
                    // SAFETY: The handle is open. This restarts it after it ran dry, or the machine slept.
                    let status = unsafe { (self.alsa.recover)(self.pcm, written as c_int, 1) };
                    self.alsa.check("the sound device failed", status)?;
                }
            }
        }
        Ok(())
    }

    pub fn drain(self) -> io::Result<()> {
        // SAFETY: The handle is open.
        let status = unsafe { (self.alsa.drain)(self.pcm) };
        // A device that ran dry has nothing left to play, and says so as a broken pipe.
        let ran_dry = io::Error::from_raw_os_error(-status).kind() == io::ErrorKind::BrokenPipe;
        if ran_dry { Ok(()) } else { self.alsa.check("the sound device failed", status) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: The handle is open, and is not used again.
        unsafe { (self.alsa.close)(self.pcm) };
    }
}
