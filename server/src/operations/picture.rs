//! Tells whether a file is a picture that a model can be shown. An API that is sent a damaged one refuses the whole
//! conversation, so anything doubtful is not a picture.

use imagesize::ImageType;

/// The largest that models' APIs take, once it is in base64.
pub const MAX_LEN: u64 = 3 << 20;

const SIDES: std::ops::RangeInclusive<usize> = 1..=8000;

/// Whether a file that starts with these bytes could be one.
pub fn could_start_with(bytes: &[u8]) -> bool {
    imagesize::image_type(bytes).is_ok()
}

pub fn media_type(file: &[u8]) -> Option<&'static str> {
    let size = imagesize::blob_size(file).ok()?;
    let (kind, is_whole) = match imagesize::image_type(file).ok()? {
        ImageType::Png => ("image/png", file.ends_with(b"IEND\xae\x42\x60\x82")),
        ImageType::Jpeg => ("image/jpeg", file.ends_with(b"\xff\xd9")),
        ImageType::Gif => ("image/gif", file.ends_with(b"\0;")),
        ImageType::Webp => ("image/webp", file[4..8] == (file.len() as u32 - 8).to_le_bytes()),
        _ => return None,
    };
    (is_whole && SIDES.contains(&size.width) && SIDES.contains(&size.height)).then_some(kind)
}
