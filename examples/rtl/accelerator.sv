// An accelerator for one group in subnet 0, anywhere in its tree: barriers, and all-reduces that sum 32-bit integers.
//
// It works on one packet at a time, a word in each cycle. It recovers from loss, copies and damage, and answers pings.
// It drops all else, so it has no aborts, timeouts or skew modes. P1 to P17 are the rules of docs/protocol.md.
module accelerator #(
    parameter int CHILDREN  /*verilator public*/ = 8,
    parameter int WINDOW  /*verilator public*/ = 16,  // A power of two, up to 32.
    parameter int LANES  /*verilator public*/ = 2     // A power of two.
) (
    input  logic        clk,
    input  logic        reset,         // Forgets the group.
    // The plan. Neighbours are written one at a time: children from 0, and the parent at CHILDREN.
    input  logic [19:0] plan_group,
    input  logic [15:0] plan_epoch,
    input  logic [ 5:0] plan_akey,
    input  logic [11:0] plan_cid,
    input  logic [23:0] plan_context,
    input  logic        peer_write,
    input  logic [ 7:0] peer_index,
    input  logic [11:0] peer_cid,
    input  logic [23:0] peer_context,
    // Packets.
    input  logic        in_valid,
    input  logic [31:0] in_data,
    input  logic        in_last,
    output logic        in_ready,
    output logic        out_valid,
    output logic [31:0] out_data,
    output logic        out_last,
    input  logic        out_ready,
    // While the parent owes an answer, `poll_tick` is to pulse once in each of the plan's `poll_ns`.
    output logic        waiting,
    input  logic        poll_tick,
    output logic        idle           // Its clock may stop until the next packet or tick.
);
  // P7: there are slots for twice the window and twice the lanes. By P3, every child then has a slot's result before
  // any child sends the next segment that uses it, so a slot holds only one segment.
  localparam int SegmentBits = $clog2(2 * WINDOW);
  localparam int LaneBits = $clog2(2 * LANES);
  localparam int SlotBits = LaneBits + SegmentBits;
  localparam int Slots = 2 ** SlotBits;
  localparam int PeerBits = $clog2(CHILDREN + 1);
  localparam logic [PeerBits-1:0] Parent = PeerBits'(CHILDREN);
  localparam logic [6:0] DescriptorWords = 8;

  typedef enum logic [3:0] {
    IDLE,
    CLASSIFY,     // A packet has come.
    COMBINE,      // Adds its payload to the slot's.
    CHECK_POLL,   // Looks up each segment that a child's poll asks about.
    RESEND,       // Looks up each segment that the parent lacks.
    SEND_RESULT,
    SEND_UPWARD,
    SEND_POLL,
    SEND_REPLY,   // To a ping, or to a poll that shows a loss.
    SEND_NOT_READY,
    FINISH
  } state_t;

  typedef struct packed {
    logic [31:0]         collective;
    logic [31:0]         segment;
    logic [4:0]          kind;
    logic [4:0]          data_type;
    logic [4:0]          op;
    logic                ch;
    logic [20:0]         count;  // Of the members whose data it holds.
    logic [6:0]          words;
    logic [CHILDREN-1:0] have;   // P5: the children that have sent it.
  } slot_t;

  state_t state;

  // ---- The neighbours.

  logic [11:0] cids[CHILDREN+1];
  logic [23:0] contexts[CHILDREN+1];
  logic [CHILDREN:0] peers;

  always_ff @(posedge clk) begin
    if (reset) peers <= 0;
    else if (peer_write && peer_index <= 8'(CHILDREN)) begin
      cids[PeerBits'(peer_index)] <= peer_cid;
      contexts[PeerBits'(peer_index)] <= peer_context;
      peers[PeerBits'(peer_index)] <= 1;
    end
  end

  // ---- The packet that has come.

  logic rx_valid;
  logic [287:0] rx_head;
  logic [6:0] rx_words, word;
  logic [31:0] rx_data;
  logic [1:0] rx_padcnt;

  packet_rx rx (
      .clk,
      .reset,
      .in_valid,
      .in_data,
      .in_last,
      .in_ready,
      .valid(rx_valid),
      .done(state == FINISH),
      .head(rx_head),
      .rest_words(rx_words),
      .rest_index(word),
      .rest_data(rx_data),
      .padcnt(rx_padcnt)
  );

  /* verilator lint_off UNUSED */
  genz_pkg::header_t rx_header;
  genz_pkg::ctxid_collective_req_lead_t rx_lead;
  genz_pkg::ctxid_collective_req_body_t rx_body;
  /* verilator lint_on UNUSED */
  logic [PeerBits-1:0] sender;
  logic [23:0] rx_reqctxid;
  logic [6:0] payload_start;
  logic is_neighbour, is_request, is_response, is_admitted, is_ping, is_served;

  assign {rx_body, rx_lead, rx_header} = rx_head;
  assign rx_reqctxid = genz_pkg::ctxid_collective_req_body_reqctxid(rx_body);
  assign payload_start = rx_lead.ds ? DescriptorWords : 7'd0;

  always_comb begin
    sender = 0;
    is_neighbour = 0;
    for (int n = 0; n <= CHILDREN; n++) begin
      if (peers[n] && cids[n] == rx_header.scid) begin
        sender = PeerBits'(n);
        is_neighbour = 1;
      end
    end
  end

  assign is_request = genz_pkg::header_opcode(rx_header) == genz_pkg::CTXID_COLLECTIVE_REQ_OPCODE
      && rx_body.rspctxid == plan_context && rx_reqctxid == contexts[sender];
  assign is_response = genz_pkg::header_opcode(rx_header) == genz_pkg::CTXID_COLLECTIVE_RSP_OPCODE
      && rx_reqctxid == plan_context && rx_body.rspctxid == contexts[sender];
  // P1.
  assign is_admitted = rx_header.ocl == genz_pkg::CTXID_COLLECTIVE_REQ_OCL && !rx_header.gc && !rx_header.nh
      && is_neighbour && genz_pkg::header_dcid(rx_header) == plan_cid && rx_header.akey == plan_akey
      && rx_body.group == plan_group && rx_body.epoch == plan_epoch;
  assign is_ping = is_request && rx_lead.flow == genz_pkg::FLOW_NOTICE && rx_lead.kind == genz_pkg::KIND_PING;
  assign is_served = (sender == Parent ? is_response : is_request)
      && rx_lead.flow == genz_pkg::FLOW_FAN_IN && rx_body.phase == 0 && !rx_lead.ro && !rx_lead.cs
      && rx_words >= payload_start && rx_words - payload_start <= 7'd64
      && (rx_lead.poll ? rx_words != 0 : rx_lead.kind == genz_pkg::KIND_BARRIER
          || rx_lead.kind == genz_pkg::KIND_ALL_REDUCE && rx_body.op == genz_pkg::OP_SUM
          && (rx_body.type_ == genz_pkg::TYPE_U32 || rx_body.type_ == genz_pkg::TYPE_I32));

  // ---- The slots. `collective` and `segment` select one, except while one is polled for.

  slot_t slot, updated;
  logic [$bits(slot)-1:0] slots[Slots];
  logic [31:0] sums[Slots*64];
  logic [31:0] descriptors[2*LANES*8];
  logic [Slots-1:0] used, upward, answered, to_poll;
  logic [31:0] collective, segment, age;
  logic [SlotBits-1:0] index, polled, next_polled;
  logic [LaneBits-1:0] lane;
  logic [CHILDREN-1:0] sender_bit;
  logic [5:0] element;
  logic is_held, is_newer, is_adding;

  assign lane = collective[LaneBits-1:0];
  assign index = state == SEND_POLL ? polled : {lane, segment[SegmentBits-1:0]};
  assign slot = slots[index];
  assign sender_bit = CHILDREN'(1) << sender;
  assign element = 6'(word - payload_start);
  // P2: collectives are compared as serial numbers.
  assign age = collective - slot.collective;
  assign is_held = used[index] && age == 0 && segment == slot.segment;
  assign is_newer = !used[index] || (age == 0 ? segment > slot.segment : !age[31]);
  assign is_adding = is_held && is_request;

  always_comb begin
    updated.collective = collective;
    updated.segment = segment;
    updated.kind = rx_lead.kind;
    updated.data_type = rx_body.type_;
    updated.op = rx_body.op;
    updated.ch = rx_lead.ch || is_adding && slot.ch;  // P8.
    updated.count = rx_body.contributors + (is_adding ? slot.count : 21'd0);
    updated.words = rx_words - payload_start;
    updated.have = sender_bit | (is_held ? slot.have : CHILDREN'(0));
  end

  always_comb begin
    next_polled = 0;
    for (int n = Slots - 1; n >= 0; n--) if (to_poll[n]) next_polled = SlotBits'(n);
  end

  // ---- What to do.

  logic sent;
  logic [CHILDREN-1:0] targets, other_targets;  // The children that are yet to be sent the result.
  logic [31:0] asked, lost;  // A poll's bitmap, which shifts as `segment` moves on, and the reply's.

  assign other_targets = targets & (targets - CHILDREN'(1));
  assign waiting = upward != 0;
  assign idle = state == IDLE && !rx_valid && to_poll == 0;

  always_ff @(posedge clk) begin
    if (poll_tick) to_poll <= upward;
    case (state)
      IDLE: begin
        collective <= rx_body.collective;
        segment <= rx_body.segment;
        polled <= next_polled;
        word <= 0;
        if (rx_valid) state <= CLASSIFY;
        else if (to_poll != 0) state <= SEND_POLL;
      end
      CLASSIFY: begin
        asked <= rx_lead.poll ? rx_data : 32'd0;
        lost <= 0;
        targets <= sender_bit;
        if (is_admitted && is_ping) state <= SEND_REPLY;  // P17.
        else if (!is_admitted || !is_served) state <= FINISH;
        else if (rx_lead.poll) state <= is_request ? CHECK_POLL : RESEND;
        else if (is_response) state <= is_held && upward[index] ? COMBINE : FINISH;
        else if (!is_held) state <= is_newer ? COMBINE : FINISH;
        else if (answered[index]) state <= SEND_RESULT;  // P5: a repeat is answered from memory.
        else state <= (slot.have & sender_bit) == 0 ? COMBINE : FINISH;
      end
      COMBINE: begin
        word <= word + 7'd1;
        if (word < payload_start) descriptors[{lane, word[2:0]}] <= rx_data;
        else if (word < rx_words) sums[{index, element}] <= rx_data + (is_adding ? sums[{index, element}] : 32'd0);
        else begin
          slots[index] <= updated;
          used[index] <= 1;
          upward[index] <= 0;
          answered[index] <= 0;
          to_poll[index] <= 0;
          targets <= peers[CHILDREN-1:0];
          if (updated.have != peers[CHILDREN-1:0]) state <= FINISH;
          else if (is_request && peers[CHILDREN]) begin
            upward[index] <= 1;
            state <= SEND_UPWARD;
          end else begin
            answered[index] <= 1;
            state <= SEND_RESULT;
          end
        end
      end
      // P10: a segment counts as lost unless it is held and its answer is yet to come.
      CHECK_POLL: begin
        if (asked[0]) lost[5'(segment-rx_body.segment)] <= !is_held || answered[index] || (slot.have & sender_bit) == 0;
        asked <= asked >> 1;
        segment <= segment + 1;
        if (asked == 0) state <= lost != 0 ? SEND_REPLY : SEND_NOT_READY;
      end
      RESEND: begin
        if (asked == 0) state <= FINISH;
        else if (asked[0] && is_held && upward[index]) begin
          asked[0] <= 0;
          state <= SEND_UPWARD;
        end else begin
          asked   <= asked >> 1;
          segment <= segment + 1;
        end
      end
      SEND_RESULT: begin
        if (sent) targets <= other_targets;
        if (sent && other_targets == 0) state <= FINISH;
      end
      SEND_UPWARD: if (sent) state <= RESEND;
      SEND_POLL: begin
        if (sent) begin
          to_poll[index] <= 0;
          state <= IDLE;
        end
      end
      SEND_REPLY, SEND_NOT_READY: if (sent) state <= FINISH;
      default: state <= IDLE;
    endcase
    if (reset) begin
      state <= IDLE;
      {used, upward, to_poll} <= 0;
    end
  end

  // ---- The packet that goes out. An answer to a ping or a poll repeats what came; all else comes from the slot.

  genz_pkg::header_t tx_header;
  genz_pkg::ctxid_collective_req_lead_t tx_lead;
  genz_pkg::ctxid_collective_req_body_t tx_body;
  genz_pkg::core64_standalone_ack_lead_t ack_lead;
  genz_pkg::acked_t acked;
  logic [PeerBits-1:0] receiver;
  logic [6:0] tx_words, tx_word, tx_start;
  logic [31:0] tx_data;
  logic is_upward, is_ack, is_answer;

  assign is_upward = state == SEND_UPWARD || state == SEND_POLL;
  assign is_ack = state == SEND_NOT_READY;
  assign is_answer = state == SEND_REPLY || is_ack;
  assign tx_start = state == SEND_UPWARD && slot.segment == 0 ? DescriptorWords : 7'd0;

  always_comb begin
    receiver = is_upward ? Parent : sender;
    for (int n = CHILDREN - 1; n >= 0; n--) if (state == SEND_RESULT && targets[n]) receiver = PeerBits'(n);
  end

  always_comb begin
    tx_lead = 0;
    tx_lead.kind = is_answer ? rx_lead.kind : slot.kind;
    tx_lead.flow = is_answer ? rx_lead.flow : genz_pkg::FLOW_FAN_IN;
    tx_lead.ch = !is_answer && slot.ch;
    tx_lead.poll = is_answer ? rx_lead.poll : state == SEND_POLL;
    tx_lead.ds = tx_start != 0;

    tx_body = genz_pkg::ctxid_collective_req_body_set_reqctxid(192'd0, is_upward ? plan_context : contexts[receiver]);
    tx_body.rspctxid = is_upward ? contexts[receiver] : plan_context;
    tx_body.epoch = plan_epoch;
    tx_body.group = plan_group;
    tx_body.phase = is_answer ? rx_body.phase : 12'd0;
    tx_body.collective = is_answer ? rx_body.collective : slot.collective;
    tx_body.segment = is_answer ? rx_body.segment : slot.segment;
    tx_body.contributors = is_answer || state == SEND_POLL ? 21'd0 : slot.count;
    tx_body.type_ = is_answer ? rx_body.type_ : slot.data_type;
    tx_body.op = is_answer ? rx_body.op : slot.op;

    ack_lead = 0;
    ack_lead.reason = genz_pkg::REASON_RESP_NOT_READY0;
    acked = 0;
    acked.group = plan_group;
    acked.epoch = plan_epoch;
    acked.collective = rx_body.collective;
    acked.segment = rx_body.segment;
    acked.kind = rx_lead.kind;

    tx_header = genz_pkg::header_set_dcid(84'd0, cids[receiver]);
    tx_header = genz_pkg::header_set_opcode(tx_header, is_ack ? genz_pkg::CORE64_STANDALONE_ACK_OPCODE
        : is_upward ? genz_pkg::CTXID_COLLECTIVE_REQ_OPCODE : genz_pkg::CTXID_COLLECTIVE_RSP_OPCODE);
    tx_header.ocl = is_ack ? genz_pkg::CORE64_STANDALONE_ACK_OCL : genz_pkg::CTXID_COLLECTIVE_REQ_OCL;
    tx_header.tag = 12'(tx_body.segment + (tx_body.collective << 6));
    tx_header.scid = plan_cid;
    tx_header.akey = plan_akey;
    tx_header.nh = is_ack;
  end

  assign tx_words = is_ack ? 7'd0 : is_answer || state == SEND_POLL ? 7'(tx_lead.poll) : tx_start + slot.words;
  assign tx_data = is_answer ? lost
      : state == SEND_POLL ? 32'd1
      : tx_word < tx_start ? descriptors[{lane, tx_word[2:0]}] : sums[{index, 6'(tx_word - tx_start)}];

  packet_tx tx (
      .clk,
      .reset,
      .send(is_upward || is_answer || state == SEND_RESULT),
      .sent,
      .head(is_ack ? {64'd0, acked, ack_lead, tx_header} : {tx_body, tx_lead, tx_header}),
      .head_words(is_ack ? 7'd7 : 7'd9),
      .rest_words(tx_words),
      .rest_index(tx_word),
      .rest_data(tx_data),
      .padcnt(state == SEND_POLL ? 2'd3 : state == SEND_REPLY && rx_lead.poll ? rx_padcnt : 2'd0),
      .out_valid,
      .out_data,
      .out_last,
      .out_ready
  );
endmodule
