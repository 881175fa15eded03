//! The protobuf messages, with only the fields that are used.

use prost::{Message, Oneof};

/// The values of [`NodeRecord::node_type`].
pub(super) mod node_type {
    pub const METADATA: i32 = 1;
    pub const LOAD: i32 = 2;
    pub const STORE: i32 = 3;
    pub const COMPUTE: i32 = 4;
    pub const SEND: i32 = 5;
    pub const RECEIVE: i32 = 6;
    pub const COLLECTIVE: i32 = 7;
}

#[derive(Message)]
pub(super) struct Metadata {
    #[prost(string, tag = "1")]
    pub version: String,
}

#[derive(Message)]
pub(super) struct NodeRecord {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(int32, tag = "3")]
    pub node_type: i32,
    #[prost(uint64, repeated, tag = "4")]
    pub control_dependencies: Vec<u64>,
    #[prost(uint64, repeated, tag = "5")]
    pub data_dependencies: Vec<u64>,
    #[prost(uint64, tag = "7")]
    pub duration_us: u64,
    #[prost(message, optional, tag = "8")]
    pub inputs: Option<Operands>,
    #[prost(message, repeated, tag = "10")]
    pub attributes: Vec<Attribute>,
}

#[derive(Message)]
pub(super) struct Operands {
    #[prost(string, tag = "1")]
    pub values: String,
}

#[derive(Message)]
pub(super) struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(oneof = "Value", tags = "3, 5, 7, 9, 11, 13, 14, 15, 17, 19, 21, 23, 25, 27, 29")]
    pub value: Option<Value>,
}

#[derive(Oneof)]
pub(super) enum Value {
    #[prost(double, tag = "3")]
    Double(f64),
    #[prost(float, tag = "5")]
    Float(f32),
    #[prost(int32, tag = "7")]
    Int32(i32),
    #[prost(int64, tag = "9")]
    Int64(i64),
    #[prost(uint32, tag = "11")]
    Uint32(u32),
    #[prost(uint64, tag = "13")]
    Uint64(u64),
    #[prost(message, tag = "14")]
    Uint64List(Uint64List),
    #[prost(sint32, tag = "15")]
    Sint32(i32),
    #[prost(sint64, tag = "17")]
    Sint64(i64),
    #[prost(fixed32, tag = "19")]
    Fixed32(u32),
    #[prost(fixed64, tag = "21")]
    Fixed64(u64),
    #[prost(sfixed32, tag = "23")]
    Sfixed32(i32),
    #[prost(sfixed64, tag = "25")]
    Sfixed64(i64),
    #[prost(bool, tag = "27")]
    Bool(bool),
    #[prost(string, tag = "29")]
    Text(String),
}

#[derive(Message)]
pub(super) struct Uint64List {
    #[prost(uint64, repeated, tag = "1")]
    pub values: Vec<u64>,
}

impl NodeRecord {
    pub fn value(&self, name: &str) -> Option<&Value> {
        self.attributes.iter().find(|attribute| attribute.name == name)?.value.as_ref()
    }

    /// An attribute's number, whichever type carries it.
    pub fn number<T: TryFrom<i128>>(&self, name: &str) -> Result<Option<T>, String> {
        let number: i128 = match self.value(name) {
            None => return Ok(None),
            Some(&(Value::Int32(number) | Value::Sint32(number) | Value::Sfixed32(number))) => number.into(),
            Some(&(Value::Int64(number) | Value::Sint64(number) | Value::Sfixed64(number))) => number.into(),
            Some(&(Value::Uint32(number) | Value::Fixed32(number))) => number.into(),
            Some(&(Value::Uint64(number) | Value::Fixed64(number))) => number.into(),
            Some(&Value::Double(number)) => number as i128,
            Some(&Value::Float(number)) => number as i128,
            Some(&Value::Bool(flag)) => flag.into(),
            Some(Value::Text(_) | Value::Uint64List(_)) => return Err(format!("its {name} is not a number")),
        };
        T::try_from(number).map(Some).map_err(|_| format!("its {name} of {number} is out of range"))
    }

    /// An attribute's text, or its number as text. Empty text is no value.
    pub fn text(&self, name: &str) -> Result<Option<String>, String> {
        match self.value(name) {
            Some(Value::Text(text)) => Ok((!text.is_empty()).then(|| text.clone())),
            _ => Ok(self.number::<i128>(name)?.map(|number| number.to_string())),
        }
    }
}
