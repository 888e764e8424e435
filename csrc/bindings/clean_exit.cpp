// Sends a message if the process exits with status 0. Python's own exit handlers are not told the status.
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstdlib>
#include <string>

#include "bindings/module.h"

namespace seamline {
namespace {

struct ExitMessage {
  int socket;
  std::string bytes;
  int timeout_ms;
};

void send_if_clean(int status, void* argument) {
  const std::unique_ptr<ExitMessage> pending(static_cast<ExitMessage*>(argument));
  if (status != 0) return;
  send(pending->socket, pending->bytes.data(), pending->bytes.size(), MSG_NOSIGNAL);
  // Were we to hang up first, a reset could overtake the message.
  char ignored[4096];
  pollfd readable{pending->socket, POLLIN, 0};
  while (poll(&readable, 1, pending->timeout_ms) > 0) {
    if (recv(pending->socket, ignored, sizeof ignored, 0) <= 0) break;
  }
}

// Keeps a copy of the socket open until the exit.
void send_at_clean_exit(int socket, nb::bytes message, double timeout_seconds) {
  auto* pending = new ExitMessage{
      .socket = fcntl(socket, F_DUPFD_CLOEXEC, 0),
      .bytes = {message.c_str(), message.size()},
      .timeout_ms = static_cast<int>(1000 * timeout_seconds),
  };
#ifdef __GLIBC__
  on_exit(send_if_clean, pending);
#else
  send_if_clean(0, pending);
#endif
}

}  // namespace

void bind_clean_exit(nb::module_& module) { module.def("send_at_clean_exit", send_at_clean_exit); }

}  // namespace seamline
