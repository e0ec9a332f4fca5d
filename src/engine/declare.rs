//! Declares each setting once. Its flag, its field in a row, a request and a manifest, and its Python keyword follow.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Takes a field out of a JSON object. Null counts as absent.
pub(super) fn take<T: DeserializeOwned>(fields: &mut Map<String, Value>, name: &str) -> Result<Option<T>> {
    serde_json::from_value(fields.shift_remove(name).unwrap_or_default()).with_context(|| format!("bad `{name}`"))
}

/// Makes a struct of settings and a struct of overrides for them. A setting's doc comment is its flag's help.
///
/// - `values` always have one. Without a default, a manifest must give it.
/// - `optional` ones may have none.
/// - `switches` are booleans with a default, and with a flag that sets them to one value.
///
/// The fields in each struct's own braces are left to the caller.
macro_rules! declare_settings {
    (
        $(#[$meta:meta])* pub struct $settings:ident { $($(#[$own_meta:meta])* pub $own:ident: $own_type:ty,)* }
        $(#[$overrides_meta:meta])* pub struct $overrides:ident { $($overrides_own:tt)* }
        values { $($(#[doc = $doc:literal])* $(#[arg $arg:tt])? $value:ident: $type:ty $(= $default:expr)?,)* }
        optional { $($(#[doc = $optional_doc:literal])* $(#[arg $optional_arg:tt])? $optional:ident: $optional_type:ty,)* }
        switches { $($(#[doc = $switch_doc:literal])* $flag:ident sets $switch:ident = $usual:literal to $set:literal,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        pub struct $settings {
            $($(#[doc = $doc])* pub $value: $type,)*
            $($(#[doc = $optional_doc])* pub $optional: Option<$optional_type>,)*
            $(pub $switch: bool,)*
            $($(#[$own_meta])* pub $own: $own_type,)*
        }

        #[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize, clap::Args)]
        $(#[$overrides_meta])*
        pub struct $overrides {
            $($(#[doc = $doc])* #[arg(long, allow_negative_numbers = true)] $(#[arg $arg])? pub $value: Option<$type>,)*
            $($(#[doc = $optional_doc])* #[arg(long)] $(#[arg $optional_arg])? pub $optional: Option<$optional_type>,)*
            $($(#[doc = $switch_doc])* #[arg(long)] pub $flag: bool,)*
            $($overrides_own)*
        }

        impl $settings {
            /// Takes its fields out of a file's.
            pub(super) fn take(
                fields: &mut serde_json::Map<String, serde_json::Value>,
                $($own: $own_type,)*
            ) -> anyhow::Result<Self> {
                use super::declare::take;
                Ok(Self {
                    $($value: take(fields, stringify!($value))?
                        $(.or(Some($default)))?
                        .ok_or_else(|| anyhow::anyhow!("missing field `{}`", stringify!($value)))?,)*
                    $($optional: take(fields, stringify!($optional))?,)*
                    $($switch: take(fields, stringify!($switch))?.unwrap_or($usual),)*
                    $($own,)*
                })
            }
        }

        impl $overrides {
            fn overlay(&self, defaults: $settings) -> $settings {
                $settings {
                    $($value: Clone::clone(&self.$value).unwrap_or(defaults.$value),)*
                    $($optional: Clone::clone(&self.$optional).or(defaults.$optional),)*
                    $($switch: if self.$flag { $set } else { defaults.$switch },)*
                    ..defaults
                }
            }
        }
    };
}

pub(super) use declare_settings;
