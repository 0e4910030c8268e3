#include "net/websocket.h"

#include <fcntl.h>

#include <chrono>
#include <tuple>
#include <utility>

#include <boost/asio/connect.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/websocket/ssl.hpp>
#include <boost/beast/websocket/stream.hpp>
#include <fmt/format.h>

namespace ripstop {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
namespace websocket = boost::beast::websocket;
using Tcp = asio::ip::tcp;
using Status = boost::system::error_code;

constexpr std::chrono::seconds kOpeningTime{20};
constexpr std::chrono::seconds kSilenceTime{60};
constexpr std::size_t kMaskingBytes = std::size_t{64} << 10;
constexpr std::size_t kKeptBytes = std::size_t{1} << 20;
constexpr std::string_view kBearer = "Bearer ";

asio::ssl::context context_of(const Identity& identity) {
  SSL_CTX_up_ref(identity.context());
  return asio::ssl::context(identity.context());
}

std::string reason_for(const Status& status) {
  if (status == asio::error::eof || status == asio::ssl::error::stream_truncated ||
      status == http::error::end_of_stream || status == websocket::error::closed) {
    return "it closed the connection";
  }
  if (status == boost::beast::error::timeout) return "it has been silent for a minute";
  if (status.category() == asio::error::get_ssl_category()) return "TLS: " + status.message();
  return status.message();
}

}  // namespace

/// Each method is a step, which ends by naming the next. Pending operations keep it alive.
class WebSocket::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(EventLoop& loop, const Identity& identity, Events events)
      : context_(context_of(identity)),
        stream_(loop.context(), context_),
        resolver_(loop.context()),
        opening_(loop.context()),
        events_(std::move(events)) {
    stream_.read_message_max(kMostMessageBytes);
    stream_.write_buffer_bytes(kMaskingBytes);
    stream_.auto_fragment(false);
    stream_.set_option(
        websocket::stream_base::timeout{websocket::stream_base::none(), kSilenceTime, true});
  }

  void dial(Destination destination) {
    destination_ = std::move(destination);
    limit_opening();
    const Address& first = destination_.proxy ? destination_.proxy->address : destination_.address;
    if (destination_.proxy) culprit_ = fmt::format("the proxy {}: ", first.text());
    resolver_.async_resolve(first.ip, std::to_string(first.port),
                            [self = shared_from_this()](const Status& status, const auto& found) {
                              if (self->goes_on(status)) self->connect(found);
                            });
  }

  void answer(Fd accepted, Doorman doorman) {
    doorman_ = std::move(doorman);
    limit_opening();
    const bool is_v6 = local_address(accepted).ip.find(':') != std::string::npos;
    socket().assign(is_v6 ? Tcp::v6() : Tcp::v4(), accepted.release());
    tls().async_handshake(asio::ssl::stream_base::server, then(&Connection::read_request));
  }

  void write(std::string bytes, bool is_text) {
    outgoing_ = std::move(bytes);
    stream_.text(is_text);
    stream_.async_write(asio::buffer(outgoing_), then(&Connection::written));
  }

  void abandon() {
    over_ = true;
    Status ignored;
    std::ignore = socket().close(ignored);
    resolver_.cancel();
    opening_.cancel();
  }

 private:
  struct Next {
    std::shared_ptr<Connection> self;
    void (Connection::*step)();

    template <class... Results>
    void operator()(const Status& status, const Results&... /*results*/) const {
      if (self->goes_on(status)) ((*self).*step)();
    }
  };

  Next then(void (Connection::*step)()) { return {shared_from_this(), step}; }
  asio::ssl::stream<Tcp::socket>& tls() { return stream_.next_layer(); }
  Tcp::socket& socket() { return tls().next_layer(); }

  bool goes_on(const Status& status) {
    if (status) end({culprit_ + reason_for(status)});
    return !over_;
  }

  void end(const Closure& closure) {
    if (over_) return;
    abandon();
    events_.closed(closure);
  }

  void limit_opening() {
    opening_.expires_after(kOpeningTime);
    opening_.async_wait([self = shared_from_this()](const Status& cancelled) {
      if (!cancelled && !self->open_) self->end({self->culprit_ + "it does not answer"});
    });
  }

  // Dialling.

  void connect(const Tcp::resolver::results_type& endpoints) {
    asio::async_connect(socket(), endpoints, then(&Connection::connected));
  }

  void connected() {
    Status ignored;
    std::ignore = socket().set_option(Tcp::no_delay(true), ignored);
    ::fcntl(socket().native_handle(), F_SETFD, FD_CLOEXEC);
    if (!destination_.proxy) return start_tls();
    const std::string& authorization = destination_.proxy->authorization;
    outgoing_ = fmt::format(
        "CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n{1}\r\n", destination_.address.text(),
        authorization.empty() ? "" : fmt::format("Proxy-Authorization: {}\r\n", authorization));
    asio::async_write(socket(), asio::buffer(outgoing_), then(&Connection::read_tunnel));
  }

  void read_tunnel() {
    tunnel_.skip(true);
    http::async_read(socket(), incoming_, tunnel_, then(&Connection::enter_tunnel));
  }

  void enter_tunnel() {
    const unsigned code = tunnel_.get().result_int();
    if (code / 100 != 2) return end({fmt::format("{}it answers with status {}", culprit_, code)});
    culprit_.clear();
    incoming_.clear();
    start_tls();
  }

  void start_tls() {
    // Firewalls that route by name want it.
    Status not_numeric;
    asio::ip::make_address(destination_.address.ip, not_numeric);
    if (not_numeric) {
      SSL_set_tlsext_host_name(tls().native_handle(), destination_.address.ip.c_str());
    }
    tls().async_handshake(asio::ssl::stream_base::client, then(&Connection::upgrade));
  }

  void upgrade() {
    if (peer_fingerprint(tls().native_handle()) != destination_.fingerprint) {
      return end(
          {"its certificate is not the one that the invitation named. Another server is at "
           "that address, or something on the way inspects TLS"});
    }
    stream_.set_option(websocket::stream_base::decorator(
        [secret = destination_.secret](websocket::request_type& request) {
          if (!secret.empty())
            request.set(http::field::authorization, std::string(kBearer) + secret);
        }));
    stream_.async_handshake(response_, destination_.address.text(), destination_.path,
                            [self = shared_from_this()](const Status& status) {
                              if (self->response_.result() == http::status::forbidden) {
                                self->end({self->response_.body(), true});
                              }
                              if (self->goes_on(status)) self->opened();
                            });
  }

  // Answering.

  void read_request() { http::async_read(tls(), incoming_, request_, then(&Connection::judge)); }

  void judge() {
    incoming_.clear();
    std::string secret(request_[http::field::authorization]);
    secret.erase(0, kBearer.size());
    const std::optional<std::string> refusal =
        doorman_({peer_fingerprint(tls().native_handle()), std::string(request_.target()), secret});
    if (over_) return;
    if (!refusal) return stream_.async_accept(request_, then(&Connection::opened));
    if (refusal->empty()) return refused();
    outgoing_ = fmt::format(
        "HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain; charset=utf-8\r\n"
        "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        refusal->size(), *refusal);
    asio::async_write(tls(), asio::buffer(outgoing_), then(&Connection::refused));
  }

  void refused() { end({"it was refused"}); }

  // Open.

  void opened() {
    open_ = true;
    opening_.cancel();
    events_.opened();
    read();
  }

  void read() {
    if (!over_) stream_.async_read(incoming_, then(&Connection::received));
  }

  void received() {
    events_.received({static_cast<const char*>(incoming_.data().data()), incoming_.size()},
                     stream_.got_text());
    incoming_.clear();
    if (incoming_.capacity() > kKeptBytes) incoming_.shrink_to_fit();
    read();
  }

  void written() { events_.written(std::move(outgoing_)); }

  asio::ssl::context context_;
  websocket::stream<asio::ssl::stream<Tcp::socket>, false> stream_;
  Tcp::resolver resolver_;
  asio::steady_timer opening_;
  Events events_;
  Destination destination_;
  Doorman doorman_;
  http::response_parser<http::empty_body> tunnel_;
  http::request<http::empty_body> request_;
  websocket::response_type response_;
  boost::beast::flat_buffer incoming_;
  std::string outgoing_;
  std::string culprit_;  // Begins a reason, while that would be the proxy's fault.
  bool open_ = false;
  bool over_ = false;
};

WebSocket::WebSocket(EventLoop& loop, const Identity& identity, Destination destination,
                     Events events)
    : connection_(std::make_shared<Connection>(loop, identity, std::move(events))) {
  connection_->dial(std::move(destination));
}

WebSocket::WebSocket(EventLoop& loop, const Identity& identity, Fd socket, Doorman doorman,
                     Events events)
    : connection_(std::make_shared<Connection>(loop, identity, std::move(events))) {
  connection_->answer(std::move(socket), std::move(doorman));
}

WebSocket::~WebSocket() {  // NOLINT(bugprone-exception-escape): cancelling a timer cannot fail.
  connection_->abandon();
}

void WebSocket::write(std::string bytes, bool is_text) {
  connection_->write(std::move(bytes), is_text);
}

}  // namespace ripstop
