//! A packet as `genz decode` shows it.

use genz_capture::{Found, Frame, Relation};
use genz_wire::ack::Ack;
use genz_wire::collective::{Acked, Collective, DataType};
use genz_wire::format::{Dissection, Origin, Value};
use genz_wire::multicast::Encap;
use genz_wire::{Error, Packet};

/// One packet, with all that the output formats say about it.
pub struct Decoded<'a> {
    pub frame: &'a Frame<'a>,
    /// The packet, if its length is sound.
    pub packet: Option<Packet<'a>>,
    pub dissection: Dissection<'a>,
    pub error: Option<Error>,
    pub collective: Option<Collective<'a>>,
    pub relation: Option<Relation>,
    /// The type to assume where the packet names none.
    pub data_type: Option<DataType>,
}

impl<'a> Decoded<'a> {
    pub fn new(frame: &'a Frame<'a>, found: &Found<'a>, data_type: Option<DataType>) -> Self {
        let dissection = found.dissect();
        let is_ours = dissection.format().origin() == Origin::Project;
        let collective = found.packet.ok().filter(|_| is_ours).and_then(|packet| Collective::parse(packet).ok());
        let (packet, error) = (found.packet.ok(), found.error(&dissection));
        Self { frame, packet, dissection, error, collective, relation: None, data_type }
    }

    /// The packet that this one encapsulates.
    pub fn inner(&self) -> Option<Self> {
        let is_ours = self.dissection.format().origin() == Origin::Project;
        let inner = Encap::parse(self.packet.filter(|_| is_ours)?).ok()?.inner;
        (!inner.is_empty()).then(|| Self::new(self.frame, &Found::new(inner), self.data_type))
    }

    /// The error in words, which start with its kind.
    pub fn error_text(&self) -> Option<String> {
        let is_cut = matches!(self.error, Some(Error::Truncated { .. })) && self.frame.cut > 0;
        Some(self.error?.to_string() + if is_cut { ", cut by the capture's snap length" } else { "" })
    }

    /// The collective request that it is, answers or carries.
    pub fn subject(&self) -> Option<Acked> {
        if let Some(collective) = self.collective {
            return Acked::from_next(&collective.head.ack_next());
        }
        match Ack::parse(self.packet?) {
            Ok(ack) if !self.frame.hardware => Acked::from_next(&ack.next?),
            _ => self.inner()?.subject(),
        }
    }

    /// Its payload, which is empty if it has none.
    pub fn payload(&self) -> &'a [u8] {
        match self.collective {
            Some(collective) => collective.payload,
            None => match self.dissection.get("payload") {
                Some(Value::Bytes(payload)) => payload,
                _ => &[],
            },
        }
    }
}
