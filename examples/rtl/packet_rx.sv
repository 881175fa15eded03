// Takes packets a word at a time, drops those with a wrong length or CRC, and holds each other one until `done`.
module packet_rx (
    input  logic         clk,
    input  logic         reset,
    input  logic         in_valid,
    input  logic [ 31:0] in_data,
    input  logic         in_last,
    output logic         in_ready,
    output logic         valid,
    input  logic         done,
    output logic [287:0] head,        // The first nine words: header, lead and a collective's body.
    output logic [  6:0] rest_words,  // How many words lie between those and the last.
    input  logic [  6:0] rest_index,
    output logic [ 31:0] rest_data,
    output logic [  1:0] padcnt
);
  localparam logic [6:0] HeadWords = 9;

  logic [31:0] rest[128];
  logic [ 6:0] taken;
  logic [23:0] ecrc;

  /* verilator lint_off UNUSED */
  genz_pkg::header_t header;
  genz_pkg::ctxid_collective_req_end_t last;
  /* verilator lint_on UNUSED */
  logic is_sound;

  assign header = head[83:0];
  assign last = in_data;
  assign is_sound = taken >= HeadWords
      && genz_pkg::header_len(header) == taken + 7'd1
      && header.pcrc == genz_pkg::pcrc_of(header.vc, taken + 7'd1)
      && last.ecrc == genz_pkg::ecrc_end(ecrc, in_data[7:0]);
  assign in_ready = !valid;
  assign rest_data = rest[rest_index];

  always_ff @(posedge clk) begin
    if (done) valid <= 0;
    if (in_valid && in_ready) begin
      if (taken < HeadWords) head <= {in_data, head[287:32]};
      else rest[taken-HeadWords] <= in_data;
      taken <= in_last ? 7'd0 : taken + 7'd1;
      ecrc  <= in_last ? genz_pkg::ECRC_START : genz_pkg::ecrc_word(ecrc, in_data);
      if (in_last) begin
        valid <= is_sound;
        rest_words <= taken - HeadWords;
        padcnt <= last.padcnt;
      end
    end
    if (reset) begin
      valid <= 0;
      taken <= 0;
      ecrc  <= genz_pkg::ECRC_START;
    end
  end
endmodule
