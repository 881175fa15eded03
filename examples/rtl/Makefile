# Builds the accelerator with Verilator, and runs it among genz's own nodes. docs/rtl.md explains it.
#
#     make GENZ=path/to/genz            lint, simulate, conformance and campaign
#     make GENZ=path/to/genz synth      synthesize with Yosys

GENZ ?= genz
BUILD ?= build
SEEDS ?= 20

# A relative path may be from here, or from where `make -C` was typed.
genz := $(or $(abspath $(firstword $(wildcard $(GENZ) $(PWD)/$(GENZ)))),$(GENZ))
sources := $(BUILD)/genz_pkg.sv packet_rx.sv packet_tx.sv accelerator.sv
bench := $(BUILD)/bench
# The design plays the tree root and one accelerator below it.
run := "$(genz)" sim fabric.toml --cosim a0=$(bench) --cosim a1=$(bench)

.PHONY: check lint sim conform campaign synth clean FORCE
.DELETE_ON_ERROR:

check: lint sim conform campaign

lint: $(sources)
	verilator --lint-only -Wall --top-module accelerator $(sources)

# genz checks every member's result, and `conform` checks every packet. A second run must give the same capture.
sim: $(bench)
	$(run) --capture $(BUILD)/run.pcapng
	"$(genz)" conform --faults $(BUILD)/run.pcapng
	$(run) --capture $(BUILD)/again.pcapng > /dev/null
	cmp $(BUILD)/run.pcapng $(BUILD)/again.pcapng

# The tester plays the design's neighbours, first at the tree root and then below it.
conform: $(bench)
	"$(genz)" plan --topology tree:3x3 --window 16 --retry 20us --scramble 1 > $(BUILD)/plan.json
	for node in a0 a1; do \
	    "$(genz)" conform --plan $(BUILD)/plan.json --cosim $$node=$(bench) --save $(BUILD)/conform.pcapng || exit; \
	done

campaign: $(bench)
	rm -f $(BUILD)/coverage.json
	"$(genz)" campaign --seeds $(SEEDS) --cosim a0=$(bench) --coverage $(BUILD)/coverage.json > $(BUILD)/campaign.txt \
	    || { cat $(BUILD)/campaign.txt; false; }
	tail -n 1 $(BUILD)/campaign.txt
	"$(genz)" coverage $(BUILD)/coverage.json

synth: $(sources)
	yosys -q -p 'read_verilog -sv $(sources); synth -top accelerator -run :fine; check -assert' \
	    -p 'select -assert-none t:$$dlatch; tee -o $(BUILD)/synth.txt stat'

# It is rewritten only if it would change.
$(BUILD)/genz_pkg.sv: FORCE
	mkdir -p $(BUILD)
	"$(genz)" formats --as systemverilog --output $@.new
	cmp -s $@.new $@ || cp $@.new $@

# Only the bench is held to -Werror, and not what Verilator writes.
$(bench): $(sources) bench.cpp
	verilator --cc --exe --build -j 2 --top-module accelerator --Mdir $(BUILD)/verilated -o $(abspath $@) \
	    $(sources) $(abspath bench.cpp) > $(BUILD)/verilator.log
	$(CXX) -fsyntax-only -Wall -Wextra -Werror -isystem $(BUILD)/verilated \
	    -isystem $$(verilator --getenv VERILATOR_ROOT)/include -isystem $$(verilator --getenv VERILATOR_ROOT)/include/vltstd \
	    bench.cpp

clean:
	rm -rf $(BUILD)
