//! What a driver needs of the state machines that it runs.

use genz_wire::Packet;
use genz_wire::train::Train;

use crate::Time;
use crate::flow::FlowRequest;
use crate::meter::Mark;

/// A component that makes and consumes packets: an endpoint or an accelerator.
///
/// `handle_*` puts in and `poll_*` takes out. After any `handle_*` the driver drains [`Node::poll_event`], calls
/// [`Node::poll_transmit`] whenever the port has room until it gives `None`, and then reads [`Node::poll_deadline`].
/// Transmitting can itself raise an event or move the deadline.
pub trait Node {
    /// What is sent to the node out of band.
    type Control;
    /// What the node reports out of band.
    type Event;

    /// Takes one packet as it came off the link. The node checks its `ecrc`.
    fn handle_packet(&mut self, now: Time, packet: &[u8]);

    /// Takes each packet of a train in turn. A node may override it to save the work that they have in common.
    #[inline]
    fn handle_train(&mut self, now: Time, train: Train<'_>) {
        train.run().packets().for_each(|packet| self.handle_packet(now, packet.bytes()));
    }

    /// Takes one out-of-band message.
    fn handle_control(&mut self, now: Time, control: Self::Control);

    /// Does whatever was due by `now`. Calling it early is harmless.
    fn handle_timeout(&mut self, now: Time);

    /// Encodes the next packet at the start of `space`, which holds at least the longest packet, and gives its length.
    ///
    /// Where there is more room than that, the packet may lead a [`Train`], and the length is then that of them all.
    fn poll_transmit(&mut self, now: Time, space: &mut [u8]) -> Option<usize>;

    /// The same for any of its ports, each of which is asked when it has room. The first is [`Node::poll_transmit`]'s.
    #[inline]
    fn poll_transmit_on(&mut self, now: Time, port: usize, space: &mut [u8]) -> Option<usize> {
        (port == 0).then(|| self.poll_transmit(now, space)).flatten()
    }

    /// Given the train that it wrote last, turns that into its next one if only the address differs, and says so.
    ///
    /// A driver that still has the train may ask this instead of [`Node::poll_transmit`], to save a copy.
    #[inline]
    fn poll_readdress(&mut self, _train: &mut [u8]) -> bool {
        false
    }

    /// In the flow model, the next flow that it asks for. The driver drains these after it has asked for packets.
    #[inline]
    fn poll_flow(&mut self) -> Option<FlowRequest> {
        None
    }

    /// Takes the end of the flow that it asked for with this `tag`.
    fn handle_flow_end(&mut self, _tag: u32) {}

    /// How many of an accelerator's slots are taken. A driver asks only while it samples [levels](crate::levels).
    fn slots_in_use(&self) -> u32 {
        0
    }

    /// Reads a packet of such nodes for a [meter](crate::meter).
    fn mark(_packet: Packet<'_>) -> Option<Mark>
    where
        Self: Sized,
    {
        None
    }

    /// The next thing to report.
    fn poll_event(&mut self) -> Option<Self::Event>;

    /// When [`Node::handle_timeout`] is next needed.
    fn poll_deadline(&self) -> Option<Time>;
}
