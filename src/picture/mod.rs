//! Pictures on the host: reading and writing files, resizing, and showing an episode as a film strip or an animation.

mod caption;
mod film;
mod read;
mod resize;
mod write;

pub use film::{Frame, film_strip, write_animation};
pub(crate) use read::with_bytes;
pub use read::{MAX_PIXELS, decode, has_signature, open, open_all, pixels, upright_size};
pub use resize::{Filter, resize};
pub use write::Destination;
