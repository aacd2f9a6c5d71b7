#include "collectives/collectives.h"
#include "collectives/hosts.h"

namespace distopt {

void broadcast(Transport& transport, const Stream& stream, int root) {
  if (transport.hierarchy) return hosts::broadcast(*transport.hierarchy, stream, root);
  const std::size_t step = transport.outbox_bytes();
  const bool is_root = transport.rank == root;
  std::vector<std::size_t> sizes(transport.size);
  if (is_root) stream.copy_through();
  if (transport.size == 1) return;
  pipeline(
      transport, stream.bytes(), step,
      [&](std::size_t at) {
        std::byte* outbox = transport.outbox();
        sizes[root] = stream.bytes_at(at, step);
        if (is_root) stream.read(at, sizes[root], outbox);
        transport.share(sizes);
      },
      [&](std::size_t at, Inbox inbox) {
        if (!is_root) stream.write(at, stream.bytes_at(at, step), inbox[root]);
      });
}

void allgather(Transport& transport, std::span<const Stream> streams) {
  if (transport.hierarchy) return hosts::allgather(*transport.hierarchy, streams);
  if (transport.size == 1) return streams[0].copy_through();
  share_parts(transport, streams, streams[transport.rank]);
}

void share_parts(Transport& transport, std::span<const Stream> streams, const Stream& source) {
  const std::size_t step = transport.piece_bytes;
  std::vector<std::size_t> sizes(transport.size);
  pipeline(
      transport, longest_of(streams), step,
      [&](std::size_t at) {
        for (int peer = 0; peer < transport.size; ++peer) {
          sizes[peer] = streams[peer].bytes_at(at, step);
        }
        source.read(at, sizes[transport.rank], transport.outbox());
        transport.share(sizes);
      },
      [&](std::size_t at, Inbox inbox) {
        for (int peer = 0; peer < transport.size; ++peer) {
          streams[peer].write(at, streams[peer].bytes_at(at, step), inbox[peer]);
        }
      });
}

void alltoall(Transport& transport, std::span<const Stream> sent, std::span<const Stream> received,
              std::size_t longest) {
  const std::size_t step = transport.piece_bytes;
  std::vector<std::size_t> sent_sizes(transport.size), received_sizes(transport.size);
  pipeline(
      transport, longest, step,
      [&](std::size_t at) {
        std::byte* outbox = transport.outbox();
        for (int peer = 0; peer < transport.size; ++peer) {
          sent_sizes[peer] = sent[peer].bytes_at(at, step);
          received_sizes[peer] = received[peer].bytes_at(at, step);
          sent[peer].read(at, sent_sizes[peer], outbox + peer * step);
        }
        transport.scatter(sent_sizes, received_sizes);
      },
      [&](std::size_t at, Inbox inbox) {
        for (int peer = 0; peer < transport.size; ++peer) {
          received[peer].write(at, received[peer].bytes_at(at, step), inbox[peer]);
        }
      });
}

}  // namespace distopt
