// Plays one node of `genz sim --cosim` with the Verilated accelerator. docs/rtl.md has the protocol.

#include <cstdint>
#include <cstdio>
#include <deque>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "Vaccelerator.h"
#include "Vaccelerator_accelerator.h"

namespace {

using Design = Vaccelerator_accelerator;
using Keys = std::map<std::string, std::string>;

constexpr uint64_t PERIOD_PS = 1000;

class Bench {
  public:
    ~Bench() { dut.final(); }

    // Resets the design, and writes its place in a group.
    void join(const Keys &keys) {
        const auto number = [&](const char *key) { return std::stoull(keys.at(key)); };
        if (!keys.at("rank").empty()) throw std::runtime_error("this design is an accelerator, not a member");
        if (in_group && number("group") != dut.plan_group) throw std::runtime_error("this design serves one group");
        leave();
        in_group = true;
        dut.plan_group = number("group");
        dut.plan_epoch = number("epoch");
        dut.plan_akey = number("akey");
        dut.plan_cid = cid(keys.at("address"));
        dut.plan_context = number("context");
        poll_ps = 1000 * number("poll_ns");
        std::istringstream children(keys.at("children"));
        int index = 0;
        for (std::string child; std::getline(children, child, ',');) write_peer(index++, child);
        if (!keys.at("parent").empty()) write_peer(Design::CHILDREN, keys.at("parent"));
    }

    void leave() {
        in_group = false;
        arrived.clear();
        leaving.clear();
        is_whole = false;
        dut.in_valid = 0;
        dut.reset = 1;
        edge();
        dut.reset = 0;
    }

    void receive(const std::string &hex) {
        for (size_t at = 0; at + 8 <= hex.size(); at += 8)
            arrived.push_back({__builtin_bswap32(std::stoul(hex.substr(at, 8), nullptr, 16)), at + 16 > hex.size()});
    }

    // Clocks the design, and writes the answer to one line.
    //
    // A packet that comes later cannot change what the design does until it has asked for a word and found none. So it
    // may run ahead of the fabric until then, or until it has a packet to send, and the result is exact to the cycle.
    void answer(uint64_t now_ps) {
        if (now_ps >= clock_ps && is_whole) send();
        if (now_ps >= clock_ps && (!arrived.empty() || !dut.idle || (dut.waiting && now_ps >= tick_ps))) {
            clock_ps = (now_ps + PERIOD_PS - 1) / PERIOD_PS * PERIOD_PS;
            do cycle();
            while (!is_whole && !(dut.in_ready && arrived.empty()));
        }
        if (clock_ps > now_ps) std::cout << "wait " << clock_ps << std::endl;
        else if (dut.waiting) std::cout << "wait " << tick_ps << std::endl;
        else std::cout << "wait" << std::endl;
    }

  private:
    struct Word {
        uint32_t data;
        bool last;
    };

    static unsigned cid(const std::string &address) {
        if (std::stoul(address) >= 4096) throw std::runtime_error("this design serves only subnet 0");
        return std::stoul(address);
    }

    // `peer` is ADDRESS:CONTEXT.
    void write_peer(int index, const std::string &peer) {
        dut.peer_index = index;
        dut.peer_cid = cid(peer);
        dut.peer_context = std::stoul(peer.substr(peer.find(':') + 1));
        dut.peer_write = 1;
        edge();
        dut.peer_write = 0;
    }

    void cycle() {
        dut.in_valid = !arrived.empty();
        if (dut.in_valid) dut.in_data = arrived.front().data, dut.in_last = arrived.front().last;
        dut.out_ready = 1;
        dut.poll_tick = dut.waiting && clock_ps >= tick_ps;
        if (dut.poll_tick || !dut.waiting) tick_ps = clock_ps + poll_ps;
        if (dut.in_valid && dut.in_ready) arrived.pop_front();
        if (dut.out_valid) leaving.push_back(dut.out_data), is_whole = dut.out_last;
        edge();
        clock_ps += PERIOD_PS;
    }

    void edge() {
        dut.clk = 0;
        dut.eval();
        dut.clk = 1;
        dut.eval();
    }

    void send() {
        std::cout << "packet ";
        for (const uint32_t word : leaving) {
            char hex[9];
            std::snprintf(hex, sizeof hex, "%08x", __builtin_bswap32(word));
            std::cout << hex;
        }
        std::cout << '\n';
        leaving.clear();
        is_whole = false;
    }

    Vaccelerator dut;
    std::deque<Word> arrived;
    std::vector<uint32_t> leaving;
    bool is_whole = false;  // Whether `leaving` is a whole packet, which is sent at `clock_ps`.
    bool in_group = false;
    uint64_t clock_ps = 0;  // The time of the next rising edge.
    uint64_t tick_ps = 0;
    uint64_t poll_ps = 0;
};

Keys keys_of(std::istream &words) {
    Keys keys;
    for (std::string pair; words >> pair;) keys[pair.substr(0, pair.find('='))] = pair.substr(pair.find('=') + 1);
    return keys;
}

}  // namespace

int main(int argc, char **argv) try {
    std::ios::sync_with_stdio(false);
    // Registers start with random values, the same in each run, so that one that lacks a reset shows.
    Verilated::randSeed(1);
    Verilated::randReset(2);
    Verilated::commandArgs(argc, argv);
    Bench bench;
    bench.leave();
    for (std::string line; std::getline(std::cin, line);) {
        std::istringstream words(line);
        std::string word, hex;
        uint64_t now_ps = 0;
        words >> word >> now_ps;
        if (word == "start")
            std::cout << "offer version=1 kinds=barrier,all-reduce types=u32,i32 ops=sum children=" << Design::CHILDREN
                      << " window=" << Design::WINDOW << " lanes=" << Design::LANES << '\n';
        else if (word == "join") bench.join(keys_of(words));
        else if (word == "leave") bench.leave();
        else if (word == "packet" && words >> hex) bench.receive(hex);
        bench.answer(now_ps);
    }
} catch (const std::exception &error) {
    std::cerr << "bench: " << error.what() << '\n';
    return 1;
}
