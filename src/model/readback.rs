//! Finds what `serde_json` writes without complaint, but cannot read back.
//!
//! It writes NaN and infinity as `null`, and to any depth, so only a walk over the value itself can tell.

use std::fmt::Display;

use serde::ser::{self, Serialize, Serializer};

/// `serde_json` reads no deeper.
const MAX_DEPTH: usize = 127;

/// Why a program's own value cannot be stored. Each text finishes a sentence about it, and quotes none of it.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub(crate) enum Unfit {
    #[error("cannot be written as JSON")]
    NotJson,
    #[error("holds NaN or infinity, which JSON has no number for")]
    NotFinite,
    #[error("is nested too deeply to be read back; the limit is {MAX_DEPTH} levels")]
    TooDeep,
}

impl ser::Error for Unfit {
    fn custom<T: Display>(_: T) -> Self {
        Self::NotJson
    }
}

pub(crate) fn check(value: &impl Serialize) -> Result<(), Unfit> {
    value.serialize(Depth(0))
}

/// How many arrays and objects are open around the value that it is given.
#[derive(Clone, Copy)]
struct Depth(usize);

impl Depth {
    fn down(self, levels: usize) -> Result<Self, Unfit> {
        Some(Self(self.0 + levels)).filter(|depth| depth.0 <= MAX_DEPTH).ok_or(Unfit::TooDeep)
    }
}

/// Methods that ignore their arguments.
macro_rules! methods {
    ($self:ident: $($name:ident($($argument:ty),*) -> $output:ty = $body:expr;)*) => {
        $(fn $name($self, $(_: $argument),*) -> Result<$output, Unfit> {
            $body
        })*
    };
}

impl Serializer for Depth {
    type Ok = ();
    type Error = Unfit;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    // A variant with content is written inside an object that names it.
    methods! { self:
        serialize_bool(bool) -> () = Ok(());
        serialize_i8(i8) -> () = Ok(());
        serialize_i16(i16) -> () = Ok(());
        serialize_i32(i32) -> () = Ok(());
        serialize_i64(i64) -> () = Ok(());
        serialize_i128(i128) -> () = Ok(());
        serialize_u8(u8) -> () = Ok(());
        serialize_u16(u16) -> () = Ok(());
        serialize_u32(u32) -> () = Ok(());
        serialize_u64(u64) -> () = Ok(());
        serialize_u128(u128) -> () = Ok(());
        serialize_char(char) -> () = Ok(());
        serialize_str(&str) -> () = Ok(());
        serialize_none() -> () = Ok(());
        serialize_unit() -> () = Ok(());
        serialize_unit_struct(&'static str) -> () = Ok(());
        serialize_unit_variant(&'static str, u32, &'static str) -> () = Ok(());
        serialize_bytes(&[u8]) -> () = self.down(1).map(drop);
        serialize_seq(Option<usize>) -> Self = self.down(1);
        serialize_tuple(usize) -> Self = self.down(1);
        serialize_tuple_struct(&'static str, usize) -> Self = self.down(1);
        serialize_map(Option<usize>) -> Self = self.down(1);
        serialize_struct(&'static str, usize) -> Self = self.down(1);
        serialize_tuple_variant(&'static str, u32, &'static str, usize) -> Self = self.down(2);
        serialize_struct_variant(&'static str, u32, &'static str, usize) -> Self = self.down(2);
    }

    fn serialize_f32(self, number: f32) -> Result<(), Unfit> {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Result<(), Unfit> {
        number.is_finite().then_some(()).ok_or(Unfit::NotFinite)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Unfit> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        value: &T,
    ) -> Result<(), Unfit> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> Result<(), Unfit> {
        value.serialize(self.down(1)?)
    }
}

/// Arrays and objects, which pass each member on.
macro_rules! containers {
    ($($kind:ident: $($name:ident($($key:ty)?)),*;)*) => {
        $(impl ser::$kind for Depth {
            type Ok = ();
            type Error = Unfit;

            $(fn $name<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Result<(), Unfit> {
                value.serialize(*self)
            })*

            fn end(self) -> Result<(), Unfit> {
                Ok(())
            }
        })*
    };
}

containers! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key(), serialize_value();
    SerializeStruct: serialize_field(&'static str);
    SerializeStructVariant: serialize_field(&'static str);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf(Option<f64>),
        Newtype(Box<Tree>),
        Tuple(u128, Box<Tree>),
        Struct { child: Box<Tree> },
        List(Vec<Tree>),
        Map(BTreeMap<String, Tree>),
    }

    #[test]
    fn a_value_passes_exactly_if_it_reads_back_equal() {
        let parents: [fn(Tree) -> Tree; 5] = [
            |it| Tree::Newtype(it.into()),
            |it| Tree::Tuple(u128::MAX, it.into()),
            |it| Tree::Struct { child: it.into() },
            |it| Tree::List(vec![it]),
            |it| Tree::Map([("key".to_owned(), it)].into()),
        ];
        for parent in parents {
            for number in [None, Some(f64::MAX), Some(f64::INFINITY), Some(f64::NAN)] {
                let mut tree = Tree::Leaf(number);
                for depth in 0..130 {
                    let read = serde_json::from_str::<Tree>(&serde_json::to_string(&tree).unwrap());
                    let is_equal = read.is_ok_and(|read| read == tree);
                    assert_eq!(check(&tree).is_ok(), is_equal, "{number:?} at {depth}");
                    tree = parent(tree);
                }
            }
        }
    }
}
