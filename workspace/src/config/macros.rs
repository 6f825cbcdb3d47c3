//! Macros for the types of options.

/// Builder methods for optional fields.
macro_rules! setters {
    ($($(#[$doc:meta])* $method:ident => $field:ident: $type:ty;)*) => {
        $($(#[$doc])* pub fn $method(self, value: $type) -> Self {
            Self { $field: Some(value.into()), ..self }
        })*
    };
}

pub(crate) use setters;

/// Lets types that parse from text be read from a JSON string, in any spelling that the flag takes.
macro_rules! from_string {
    ($($type:ty),*) => {
        $(impl TryFrom<String> for $type {
            type Error = $crate::Error;

            fn try_from(text: String) -> $crate::Result<Self> {
                text.parse()
            }
        })*
    };
}

pub(crate) use from_string;

/// Lets a type that is made from [`TextOrParts`](super::json_forms::TextOrParts) be a flag.
macro_rules! from_text_or_parts {
    ($type:ty) => {
        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                TextOrParts::Text(text.into()).try_into()
            }
        }
    };
}

pub(crate) use from_text_or_parts;
