//! Builder methods for optional fields.

macro_rules! setters {
    ($($(#[$doc:meta])* $method:ident => $field:ident: $type:ty;)*) => {
        $($(#[$doc])* pub fn $method(self, value: $type) -> Self {
            Self { $field: Some(value.into()), ..self }
        })*
    };
}

pub(crate) use setters;
