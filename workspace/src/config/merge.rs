//! Merges a caller's settings with those of a spec file. The caller's take precedence.

pub trait Overlay {
    /// Returns these settings, with any that are unset taken from `lower`. Lists are concatenated.
    fn over(self, lower: Self) -> Self;
}

impl<T> Overlay for Option<T> {
    fn over(self, lower: Self) -> Self {
        self.or(lower)
    }
}

impl<T> Overlay for Vec<T> {
    fn over(self, mut lower: Self) -> Self {
        lower.extend(self);
        lower
    }
}

impl Overlay for bool {
    fn over(self, lower: Self) -> Self {
        self || lower
    }
}

/// Overlays a struct field by field. It does not compile unless every field is named.
macro_rules! overlay {
    ($type:ty { $($field:ident),* $(,)? }) => {
        impl $crate::config::Overlay for $type {
            fn over(self, lower: Self) -> Self {
                Self { $($field: $crate::config::Overlay::over(self.$field, lower.$field)),* }
            }
        }
    };
}

pub(crate) use overlay;
