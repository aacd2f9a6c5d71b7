// Ordering, threads and faults.
#include <numeric>
#include <random>

#include "errors.h"
#include "harness.h"
#include "transport/wiring.h"

namespace distopt::test {
namespace {

using namespace std::chrono_literals;

void sum_ones(Engine& engine, std::size_t count, const std::string& name = "") {
  std::vector<float> values(count, 1);
  engine.run(request_over(Kind::Allreduce, values, name));
  check(values == std::vector<float>(count, engine.size()));
}

// Stands for a rank that computes until the others have given up.
void idle_until_broken(Engine& engine) {
  while (!engine.broken()) std::this_thread::sleep_for(1ms);
}

const Test orders("named requests in different orders", [](Engine& engine) {
  constexpr int kCount = 24;
  std::mt19937 own(engine.rank());
  for (int turn = 0; turn < 4; ++turn) {
    std::vector<int> order(kCount);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, own);
    std::vector<std::vector<float>> values(kCount);
    std::vector<std::shared_ptr<Request>> requests(kCount);
    for (const int i : order) {
      values[i].assign(i * i * i, i);
      engine.submit(requests[i] = request_over(Kind::Allreduce, values[i], std::to_string(i)));
      if (own() % 4 == 0) std::this_thread::sleep_for(1ms);
    }
    std::ranges::shuffle(order, own);
    for (const int i : order) {
      if (i % 2) engine.wait(*requests[i]);
      while (!engine.poll(*requests[i])) std::this_thread::yield();
      check(values[i] == std::vector<float>(i * i * i, i * engine.size()));
    }
  }
});

const Test threads("several threads make requests", [](Engine& engine) {
  std::vector<std::jthread> workers;
  for (int number = 0; number < 3; ++number) {
    workers.emplace_back([&engine, number] {
      for (int turn = 0; turn < 20; ++turn) sum_ones(engine, 9000 * number, std::to_string(number));
    });
  }
});

const Test mismatches(
    "a mismatch changes nothing",
    [](Engine& engine) {
      const std::vector<float> before(engine.rank() == 1 ? 50'000 : 3, 1);
      std::vector<float> values = before;
      check_throws<MismatchError>([&] { engine.run(request_over(Kind::Allreduce, values)); },
                                  "(50000,) on rank 1");
      const auto tentative = request_over(Kind::Allreduce, values);
      tentative->tentative = true;
      engine.run(tentative);
      check(tentative->declined && values == before);
      check_throws<MismatchError>([&] { sum_ones(engine, 1, engine.rank() ? "b" : "a"); },
                                  "allreduce 'a' on rank 0");
      sum_ones(engine, 50'000);
    },
    2);

const Test leaving(
    "a rank leaves with a request under way",
    [](Engine& engine) {
      std::vector<float> values(100'000, 1);
      const auto request = request_over(Kind::Allreduce, values);
      engine.submit(request);
      if (engine.rank() == 1) engine.leave();
      check_throws<Error>([&] { sum_ones(engine, 1); }, "shutdown()");
      engine.wait(*request);
      check(values.back() == engine.size());
    },
    2);

const Test probes("probes of a slow rank, up to its exit",
                  [](Engine& engine) {
                    if (engine.rank() == 0) std::this_thread::sleep_for(150ms);
                    sum_ones(engine, 5);
                    if (engine.rank() == 0) std::this_thread::sleep_for(150ms);
                  },
                  2, {.warning = 20ms, .timeout = {}, .print_warnings = false});

const Test deadline("a deadline",
                    [](Engine& engine) {
                      if (engine.rank() == 1) idle_until_broken(engine);
                      check_throws<StallError>([&] { sum_ones(engine, 5, "late"); },
                                               "rank 1 on host");
                      check(engine.broken());
                    },
                    2, {.timeout = 400ms});

const Test interruption(
    "an interrupted wait",
    [](Engine& engine) {
      if (engine.rank() == 1) idle_until_broken(engine);
      if (engine.rank() == 0) {
        std::vector<float> values(5);
        const auto request = request_over(Kind::Allreduce, values);
        engine.submit(request);
        // On odd sizes the progress thread is the driver by then.
        std::this_thread::sleep_for(engine.size() % 2 * 20ms);
        const auto interrupt = [] { throw std::domain_error("Ctrl-C"); };
        check_throws<std::domain_error>([&] { engine.wait(*request, interrupt); }, "Ctrl-C");
      }
      check_throws<InterruptionError>([&] { sum_ones(engine, 5); }, "interrupted");
      check(engine.interrupted());
      engine.withdraw();
    },
    2);

const Test slow_handler("probes of a rank whose wait runs a slow signal handler",
                        [](Engine& engine) {
                          std::vector<float> values(5);
                          bool has_run = engine.rank() != 0;
                          const auto handler = [&] {
                            if (!std::exchange(has_run, true)) std::this_thread::sleep_for(1500ms);
                          };
                          if (engine.rank() != 0) std::this_thread::sleep_for(100ms);
                          engine.run(request_over(Kind::Allreduce, values), handler);
                          sum_ones(engine, 5);
                        },
                        2,
                        {.warning = 100ms, .timeout = {}, .silence = 1s, .print_warnings = false});

const Test calling_handler(
    "a collective in a signal handler, whichever thread drives",
    [](Engine& engine) {
      static std::atomic<int> refusals;
      const int before = refusals;
      sum_ones(engine, 1);
      std::vector<float> values(5);
      const auto request = request_over(Kind::Allreduce, values);
      const auto handler = [&] {
        if (engine.rank() != 0 || refusals != before) return;
        check_throws<Error>([&] { sum_ones(engine, 1); }, "called from a signal handler");
        ++refusals;
      };
      while (engine.rank() != 0 && refusals == before) std::this_thread::sleep_for(1ms);
      engine.submit(request);
      std::this_thread::sleep_for(engine.size() % 2 * 20ms);
      engine.wait(*request, handler);
    },
    2);

// Loses all but the first few messages that it sends.
class CutNetwork final : public Network {
 public:
  CutNetwork(std::shared_ptr<Network> whole, int messages)
      : whole_(std::move(whole)), messages_(messages) {}

  Ticket send(const void* data, std::size_t bytes, int peer, int tag) override {
    return messages_-- > 0 ? whole_->send(data, bytes, peer, tag) : kLost;
  }
  Ticket receive(void* data, std::size_t bytes, int peer, int tag) override {
    return whole_->receive(data, bytes, peer, tag);
  }
  bool finished(Ticket ticket) override { return ticket == kLost || whole_->finished(ticket); }
  void cancel_receive(Ticket ticket) override { whole_->cancel_receive(ticket); }
  void abort(int status) override { whole_->abort(status); }

 private:
  static constexpr Ticket kLost = UINTPTR_MAX;
  std::shared_ptr<Network> whole_;
  int messages_;
};

const Test cut_while_closing("a rank that is cut off while its group closes", [](Engine& engine) {
  if (engine.size() > 1) return;  // it makes ranks of its own
  for (const int messages : {0, 1}) {
    auto networks = make_networks(2);
    networks[1] = std::make_shared<CutNetwork>(networks[1], messages);
    const auto leave = [&](int rank) {
      const Wiring wiring{rank, {0, 0}, networks[rank], nullptr};
      Engine own(make_transport(wiring), networks[rank], {"host", "host"}, {.timeout = 400ms});
      own.wait_until_closed();
      check(rank == 1 || own.broken());
    };
    const std::jthread first(leave, 0), second(leave, 1);
  }
});

}  // namespace
}  // namespace distopt::test
