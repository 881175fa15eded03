//! Settings that are written either as one string or, at length, as an array or a table.

use std::fmt;
use std::str::FromStr;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::{Deserialize, Deserializer, de};

use crate::text::Error;

/// Reads a string through `FromStr`, or an array of names and numbers through `from_list`.
pub(super) fn word_or_list<'de, T: FromStr<Err = Error>, D: Deserializer<'de>>(
    deserializer: D,
    from_list: fn(Vec<String>) -> T,
) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a name or a number")]
    enum Item {
        Name(String),
        Number(u32),
    }

    let name = |item| match item {
        Item::Name(name) => name,
        Item::Number(number) => number.to_string(),
    };
    let convert = |items: Vec<Item>| from_list(items.into_iter().map(name).collect());
    let expected = "a word in quotes, or an array of names";
    deserializer.deserialize_any(WordOr { form: Form::Array, expected, convert: &convert })
}

/// Reads a string through `FromStr`, or a table through `from_table`.
pub(super) fn word_or_table<'de, T: FromStr<Err = Error>, Table: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
    expected: &str,
    from_table: fn(Table) -> T,
) -> Result<T, D::Error> {
    deserializer.deserialize_any(WordOr { form: Form::Table, expected, convert: &from_table })
}

/// The items between the commas of a string, if there are any.
pub(super) fn split_list(text: &str) -> Option<Vec<String>> {
    let items: Vec<_> = text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect();
    (!items.is_empty()).then_some(items)
}

/// Takes a string, or a `Long` in the given form. An untagged enum would lose the line and the cause of an error.
struct WordOr<'a, Long, T> {
    form: Form,
    expected: &'a str,
    convert: &'a dyn Fn(Long) -> T,
}

enum Form {
    Array,
    Table,
}

impl<'de, Long: Deserialize<'de>, T: FromStr<Err = Error>> de::Visitor<'de> for WordOr<'_, Long, T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, word: &str) -> Result<T, E> {
        word.parse().map_err(E::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, array: A) -> Result<T, A::Error> {
        match self.form {
            Form::Array => Long::deserialize(SeqAccessDeserializer::new(array)).map(self.convert),
            Form::Table => Err(de::Error::invalid_type(de::Unexpected::Seq, &self)),
        }
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<T, A::Error> {
        match self.form {
            Form::Table => Long::deserialize(MapAccessDeserializer::new(table)).map(self.convert),
            Form::Array => Err(de::Error::invalid_type(de::Unexpected::Map, &self)),
        }
    }
}
