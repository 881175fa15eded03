//! What a packet on any link says of the collective that it serves.

use genz_fabric::meter::{Mark, MessageId, Pair, reversed};
use genz_wire::ack::Ack;
use genz_wire::collective::{Acked, Collective};
use genz_wire::memory::{LdmRead, LdmReadResponse, Read, ReadResponse, Write};
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::multicast::Encap;
use genz_wire::{Class, Packet};

use crate::memory::TransferId;
use crate::offload::packet::{Envelope, Label, Receipt, Role, Scope, multicast_pair, pair};

/// The mark of an endpoint's or an accelerator's packet. IP traffic has none.
pub fn mark(packet: Packet<'_>) -> Option<Mark> {
    match packet.class() {
        Class::Collective => of_collective(packet),
        Class::Encap => of_collective(Packet::new(Encap::parse(packet).ok()?.inner).ok()?),
        Class::WriteMsg => {
            let WriteMsg { header, reqctxid, msgid, rcvtag, next, .. } = WriteMsg::parse(packet).ok()?;
            of_message(packet, pair(reqctxid, &header), msgid, Label::parse(rcvtag?)?, next)
        }
        Class::MulticastWriteMsg => {
            let MulticastWriteMsg { header, msgid, rcvtag, next, .. } = MulticastWriteMsg::parse(packet).ok()?;
            of_message(packet, multicast_pair(&header), msgid, Label::parse(rcvtag?)?, next)
        }
        Class::Ack => {
            let Ack { header, next, .. } = Ack::parse(packet).ok()?;
            let of_request = Acked::from_next(&next?).map(|it| Mark::Collective(it.group as u16, it.collective));
            let of_messages = || Receipt::parse(next?).map(|it| Mark::Recent(reversed(pair(it.reqctxid, &header))));
            of_request.or_else(of_messages).or_else(|| of_transfer(next))
        }
        Class::Read => of_transfer(Read::parse(packet).ok()?.next),
        Class::ReadResponse => of_transfer(ReadResponse::parse(packet).ok()?.next),
        Class::Write => of_transfer(Write::parse(packet).ok()?.next),
        Class::LdmRead => of_transfer(LdmRead::parse(packet).ok()?.next),
        Class::LdmReadResponse => of_transfer(LdmReadResponse::parse(packet).ok()?.next),
        _ => None,
    }
}

fn of_collective(packet: Packet<'_>) -> Option<Mark> {
    Collective::parse(packet).ok().map(|it| Mark::Collective(it.head.group as u16, it.head.collective))
}

fn of_transfer(next: Option<[u8; 16]>) -> Option<Mark> {
    TransferId::from_next(next?).map(|id| Mark::Collective(id.context as u16, id.collective))
}

fn of_message(packet: Packet<'_>, pair: Pair, number: u32, label: Label, next: Option<[u8; 16]>) -> Option<Mark> {
    let message = MessageId { series: (label.epoch, label.path), number };
    Some(match label.role {
        Role::Put | Role::Offer => {
            // A damaged number would mislead the meter about the whole message.
            packet.check_ecrc().ok()?;
            match Envelope::parse(label.word, next?)?.scope {
                Scope::Program => Mark::Begins(pair, message, None),
                Scope::Run { collective, .. } => Mark::Begins(pair, message, Some(collective as u32)),
            }
        }
        Role::Data => Mark::Follows(pair, message),
        Role::Get => Mark::Fetches(pair, message),
        Role::Poll => Mark::Recent(pair),
        Role::Report | Role::Gap => Mark::Recent(reversed(pair)),
    })
}
