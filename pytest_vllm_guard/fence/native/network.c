// Gives the fenced processes a network of their own. Whatever one of them binds becomes a free port
// on loopback, and they can reach nothing else.
#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "fence.h"

typedef union {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
  struct sockaddr_un local;
  char ends_in_zero[sizeof(struct sockaddr_un) + 1];
} Address;

static __thread bool is_gate_open;

// ../inside.py opens the gate for one thread, while that asks our own hub or downloads a kernel.
EXPORTED bool guard_open_gate(bool is_open) {
  const bool was_open = is_gate_open;
  is_gate_open = is_open;
  return was_open;
}

static bool applies(void) { return is_fenced() && !is_gate_open; }

static bool is_noted(const char* kind, const char* key) {
  char ignored[2];
  return recall(kind, key, ignored, sizeof ignored);
}

static bool copy(const struct sockaddr* given, socklen_t size, Address* address) {
  if (!applies() || !given || size > sizeof address->local) return false;
  memcpy(memset(address, 0, sizeof *address), given, size);
  const int family = address->any.sa_family;
  return family == AF_INET || family == AF_INET6 || family == AF_UNIX;
}

// The port lies at the same offset in both kinds of address.
static void port_text(const Address* address, char* text) {
  sprintf(text, "%u", ntohs(address->v4.sin_port));
}

static void host_text(const Address* address, char* text) {
  const struct in6_addr* v6 = &address->v6.sin6_addr;
  if (address->any.sa_family == AF_INET) {
    inet_ntop(AF_INET, &address->v4.sin_addr, text, INET6_ADDRSTRLEN);
  } else if (IN6_IS_ADDR_V4MAPPED(v6)) {
    inet_ntop(AF_INET, v6->s6_addr + 12, text, INET6_ADDRSTRLEN);
  } else {
    inet_ntop(AF_INET6, v6, text, INET6_ADDRSTRLEN);
  }
}

// An IPv6 socket that also serves IPv4 is given 127.0.0.1, so that clients of both kinds find it.
static void move_to_loopback(int socket, Address* address, const char* port) {
  address->v4.sin_port = htons(atoi(port));
  if (address->any.sa_family == AF_INET) {
    address->v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  } else if (!IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr)) {
    int is_v6_only = 0;
    getsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &is_v6_only, &(socklen_t){sizeof is_v6_only});
    inet_pton(AF_INET6, is_v6_only ? "::1" : "::ffff:127.0.0.1", &address->v6.sin6_addr);
    address->v6.sin6_scope_id = 0;
  }
}

static bool may_reach(int socket, Address* address) {
  if (address->any.sa_family == AF_UNIX) {
    char* path = address->local.sun_path;
    if (*path) return may_use_socket(path, false);
    char name[sizeof *address];
    snprintf(name, sizeof name, "@%s", path + 1);
    return !path[1] || is_noted("ports", name) || refuse("refused-addresses", name, ECONNREFUSED);
  }
  char host[INET6_ADDRSTRLEN], port[8], actual[8], whole[sizeof host + sizeof port];
  host_text(address, host);
  port_text(address, port);
  snprintf(whole, sizeof whole, "%s:%s", host, port);
  const bool is_ours = recall("ports", port, actual, sizeof actual);
  const bool is_inside = is_ours && strcmp(host, "127.0.0.1") == 0;
  if (is_noted("hosts", whole) || (is_noted("hosts", host) && !is_inside)) return true;
  if (!is_ours) return refuse("refused-addresses", whole, ECONNREFUSED);
  move_to_loopback(socket, address, actual);
  return true;
}

static void socket_text(int socket, char* text) {
  struct stat status = {0};
  fstat(socket, &status);
  sprintf(text, "%ju", (uintmax_t)status.st_ino);
}

// glibc declares these parameters as unions of every kind of address.
EXPORTED int bind(int socket, __CONST_SOCKADDR_ARG given, socklen_t size) {
  Address address;
  if (!copy(given.__sockaddr__, size, &address)) return NEXT(bind)(socket, given, size);
  if (address.any.sa_family == AF_UNIX) {
    char* path = address.local.sun_path;
    if (*path && !may_use_socket(path, true)) return -1;
    const int status = NEXT(bind)(socket, given, size);
    if (status == 0 && !*path) {
      *path = '@';
      note("ports", path, "+");
    }
    return status;
  }
  char asked[8], actual[8] = "0";
  port_text(&address, asked);
  recall("ports", asked, actual, sizeof actual);
  move_to_loopback(socket, &address, actual);
  if (NEXT(bind)(socket, &address.any, size) != 0) return -1;
  NEXT(getsockname)(socket, &address.any, &size);
  port_text(&address, actual);
  note("ports", actual, actual);
  if (strcmp(asked, "0") == 0) return 0;
  char name[24];
  socket_text(socket, name);
  note("ports", asked, actual);
  note("moved-sockets", name, asked);
  return 0;
}

// A socket seems to have the port that it asked for. torch's store refuses to start otherwise.
EXPORTED int getsockname(int socket, __SOCKADDR_ARG found, socklen_t* size) {
  const socklen_t room = size ? *size : 0;
  const int status = NEXT(getsockname)(socket, found, size);
  if (status != 0 || !applies() || room < sizeof(struct sockaddr_in)) return status;
  const int family = found.__sockaddr__->sa_family;
  if (family != AF_INET && family != AF_INET6) return 0;
  char name[24], asked[8];
  socket_text(socket, name);
  if (recall("moved-sockets", name, asked, sizeof asked)) {
    found.__sockaddr_in__->sin_port = htons(atoi(asked));
  }
  return 0;
}

EXPORTED int connect(int socket, __CONST_SOCKADDR_ARG given, socklen_t size) {
  Address address;
  if (!copy(given.__sockaddr__, size, &address)) return NEXT(connect)(socket, given, size);
  return may_reach(socket, &address) ? NEXT(connect)(socket, &address.any, size) : -1;
}

EXPORTED ssize_t sendto(int socket, const void* data, size_t length, int flags,
                        __CONST_SOCKADDR_ARG given, socklen_t size) {
  Address address;
  if (copy(given.__sockaddr__, size, &address)) {
    if (!may_reach(socket, &address)) return -1;
    given.__sockaddr__ = &address.any;
  }
  return NEXT(sendto)(socket, data, length, flags, given, size);
}

EXPORTED ssize_t sendmsg(int socket, const struct msghdr* given, int flags) {
  struct msghdr message = *given;
  Address address;
  if (copy(message.msg_name, message.msg_namelen, &address)) {
    if (!may_reach(socket, &address)) return -1;
    message.msg_name = &address;
  }
  return NEXT(sendmsg)(socket, &message, flags);
}

// A caller must be ready for fewer messages to be sent than it gave.
EXPORTED int sendmmsg(int socket, struct mmsghdr* messages, unsigned count, int flags) {
  if (!applies() || !count) return NEXT(sendmmsg)(socket, messages, count, flags);
  const ssize_t length = sendmsg(socket, &messages->msg_hdr, flags);
  if (length >= 0) messages->msg_len = length;
  return length < 0 ? -1 : 1;
}

static bool needs_no_name_server(const char* name) {
  char own[HOST_NAME_MAX + 1] = "";
  struct in_addr v4;
  gethostname(own, sizeof own - 1);
  return !*name || strchr(name, ':') || inet_aton(name, &v4) || strcmp(name, "localhost") == 0 ||
         strcmp(name, own) == 0;
}

// A name is refused before it is looked up, so that the refusal can quote it.
EXPORTED int getaddrinfo(const char* name, const char* service, const struct addrinfo* hints,
                         struct addrinfo** found) {
  const bool is_numeric = hints && hints->ai_flags & AI_NUMERICHOST;
  if (!applies() || !name || is_numeric || needs_no_name_server(name)) {
    return NEXT(getaddrinfo)(name, service, hints, found);
  }
  if (!is_noted("hosts", name)) {
    refuse("refused-addresses", name, ECONNREFUSED);
    return EAI_NONAME;
  }
  const int status = NEXT(getaddrinfo)(name, service, hints, found);
  for (const struct addrinfo* each = status ? NULL : *found; each; each = each->ai_next) {
    char host[INET6_ADDRSTRLEN];
    host_text((const Address*)each->ai_addr, host);
    note("hosts", host, "+");
  }
  return status;
}
