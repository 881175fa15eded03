// Sends a packet a word at a time, and fills in its len and both CRCs. Its inputs must hold until `sent`.
module packet_tx (
    input  logic         clk,
    input  logic         reset,
    input  logic         send,
    output logic         sent,
    input  logic [287:0] head,        // The first words, with len and pcrc left as zero.
    input  logic [  6:0] head_words,
    input  logic [  6:0] rest_words,  // How many words lie between those and the last.
    output logic [  6:0] rest_index,
    input  logic [ 31:0] rest_data,
    input  logic [  1:0] padcnt,
    output logic         out_valid,
    output logic [ 31:0] out_data,
    output logic         out_last,
    input  logic         out_ready
);
  logic [6:0] given, len;
  logic [23:0] ecrc;
  logic [287:0] sealed;
  genz_pkg::header_t header;
  genz_pkg::ctxid_collective_req_end_t last;

  assign len = head_words + rest_words + 7'd1;
  assign rest_index = given - head_words;
  assign out_valid = send;
  assign out_last = given == len - 7'd1;
  assign sent = out_valid && out_ready && out_last;

  always_comb begin
    header = genz_pkg::header_set_len(head[83:0], len);
    header.pcrc = genz_pkg::pcrc_of(header.vc, len);
    sealed = {head[287:84], header};
    last = 0;
    last.padcnt = padcnt;
    last.ecrc = genz_pkg::ecrc_end(ecrc, last[7:0]);
    if (out_last) out_data = last;
    else if (given < head_words) out_data = sealed[32*given[3:0]+:32];
    else out_data = rest_data;
  end

  always_ff @(posedge clk) begin
    if (reset || sent) begin
      given <= 0;
      ecrc  <= genz_pkg::ECRC_START;
    end else if (out_valid && out_ready) begin
      given <= given + 7'd1;
      ecrc  <= genz_pkg::ecrc_word(ecrc, out_data);
    end
  end
endmodule
