// Gen-Z packets, as written by `genz formats --as systemverilog` (genz VERSION_OF_GENZ). Do not edit.
//
// A packet is a sequence of parts, each a packed struct. Bit n of a part is bit n % 8 of its byte n / 8, so its first
// word is bits 31:0. A packet's first three words are {lead, header}. A field that is split has a member for each piece,
// and functions to get and set it whole. A name that is a keyword ends in _. Reserved bits are sent as zero.

/* verilator lint_off UNUSED */
/* verilator lint_off SYMRSVDWORD */
package genz_pkg;

// GENERATED

  // The pcrc of a packet of `len` words on channel `vc`.
  function automatic logic [5:0] pcrc_of(input logic [4:0] vc, input logic [6:0] len);
    logic [11:0] state;
    state = PCRC_ONES[11:0] ^ {vc, len};
    for (int n = 0; n < 12; n++) state = (state >> 1) ^ (state[0] ? PCRC_POLYNOMIAL[11:0] : 12'd0);
    pcrc_of = state[5:0] ^ PCRC_ONES[5:0];
  endfunction

  // The ecrc starts from ECRC_START, takes each word but the last by ecrc_word, and ends with ecrc_end.
  localparam logic [23:0] ECRC_START = ECRC_ONES[23:0];

  function automatic logic [23:0] ecrc_byte(input logic [23:0] state, input logic [7:0] data);
    logic [23:0] after;
    after = state ^ {16'd0, data};
    for (int n = 0; n < 8; n++) after = (after >> 1) ^ (after[0] ? ECRC_POLYNOMIAL[23:0] : 24'd0);
    ecrc_byte = after;
  endfunction

  function automatic logic [23:0] ecrc_word(input logic [23:0] state, input logic [31:0] data);
    ecrc_word = ecrc_byte(ecrc_byte(ecrc_byte(ecrc_byte(state, data[7:0]), data[15:8]), data[23:16]), data[31:24]);
  endfunction

  // Takes bits 7:0 of the last word, and gives what its bits 31:8 must be.
  function automatic logic [23:0] ecrc_end(input logic [23:0] state, input logic [7:0] data);
    ecrc_end = ecrc_byte(state, data) ^ ECRC_ONES[23:0];
  endfunction

endpackage
/* verilator lint_on SYMRSVDWORD */
/* verilator lint_on UNUSED */
