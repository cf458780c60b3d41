// Runs librdkafka for a benchmark. Argument: SOCKET_PATH. Each connection to that Unix socket is one
// producer or consumer. bench/src/driver/protocol.rs defines the messages.

#include <endian.h>
#include <err.h>
#include <librdkafka/rdkafka.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

constexpr int BUFFER_BYTES = 256 << 10;
constexpr int FLUSH_INTERVAL_MS = 25;
constexpr int REQUEST_TIMEOUT_MS = 60'000;
constexpr int64_t NS_PER_S = 1'000'000'000;

typedef struct {
  FILE *input;
  FILE *output;
  char *topic;
  rd_kafka_t *client;
  atomic_bool is_finished;
  char buffers[2][BUFFER_BYTES];
} Connection;

typedef struct {
  int64_t intended_time_ns;
  int64_t send_time_ns;
} SendTimes;

static int64_t get_time_ns() {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * NS_PER_S + time.tv_nsec;
}

static void *allocate_zeroed(size_t size) {
  void *memory = calloc(1, size);
  if (!memory) err(1, "cannot allocate %zu bytes", size);
  return memory;
}

static void read_exact(Connection *connection, void *buffer, size_t size) {
  if (fread(buffer, 1, size, connection->input) != size) errx(1, "a command is truncated");
}

static int32_t read_i32(Connection *connection) {
  uint32_t value;
  read_exact(connection, &value, sizeof value);
  return (int32_t)be32toh(value);
}

static int64_t read_i64(Connection *connection) {
  uint64_t value;
  read_exact(connection, &value, sizeof value);
  return (int64_t)be64toh(value);
}

// Returns a NUL-terminated field that the caller frees, or nullptr for a null field. Stores the
// field's length in `size`, unless `size` is nullptr.
static char *read_bytes(Connection *connection, size_t *size) {
  int32_t length = read_i32(connection);
  if (size) *size = length < 0 ? 0 : (size_t)length;
  if (length < 0) return nullptr;
  char *bytes = allocate_zeroed((size_t)length + 1);
  read_exact(connection, bytes, (size_t)length);
  return bytes;
}

static void write_i32(FILE *output, int32_t value) {
  fwrite(&(uint32_t){htobe32((uint32_t)value)}, sizeof value, 1, output);
}

static void write_i64(FILE *output, int64_t value) {
  fwrite(&(uint64_t){htobe64((uint64_t)value)}, sizeof value, 1, output);
}

static void write_bytes(FILE *output, const void *bytes, size_t size) {
  write_i32(output, bytes ? (int32_t)size : -1);
  if (bytes) fwrite(bytes, 1, size, output);
}

// Locks and returns the output stream. The caller writes the event's fields, and then unlocks it.
static FILE *begin_event(Connection *connection, int event_type) {
  flockfile(connection->output);
  fputc(event_type, connection->output);
  return connection->output;
}

static void write_error(Connection *connection, const char *message) {
  FILE *output = begin_event(connection, 'E');
  write_bytes(output, message, strlen(message));
  funlockfile(output);
}

static void write_ready(Connection *connection, int32_t partition_count) {
  FILE *output = begin_event(connection, 'Y');
  write_i32(output, partition_count);
  funlockfile(output);
}

// Reports and frees `error`. Returns whether `error` is nullptr.
static bool check_success(Connection *connection, rd_kafka_error_t *error) {
  if (!error) return true;
  write_error(connection, rd_kafka_error_string(error));
  rd_kafka_error_destroy(error);
  return false;
}

static void handle_delivery(rd_kafka_t *, const rd_kafka_message_t *message, void *connection) {
  int64_t ack_time_ns = get_time_ns();
  SendTimes *times = message->_private;
  if (message->err) {
    write_error(connection, rd_kafka_err2str(message->err));
  } else {
    FILE *output = begin_event(connection, 'K');
    write_i64(output, times->intended_time_ns);
    write_i64(output, times->send_time_ns);
    write_i64(output, ack_time_ns);
    funlockfile(output);
  }
  free(times);
}

static void send_record(Connection *connection) {
  SendTimes *times = allocate_zeroed(sizeof *times);
  times->intended_time_ns = read_i64(connection);
  int32_t partition = read_i32(connection);
  size_t key_size, value_size, header_size;
  char *key = read_bytes(connection, &key_size);
  char *value = read_bytes(connection, &value_size);
  int32_t header_count = read_i32(connection);
  rd_kafka_headers_t *headers = header_count ? rd_kafka_headers_new(header_count) : nullptr;
  for (; header_count > 0; header_count--) {
    char *name = read_bytes(connection, nullptr);
    char *header_value = read_bytes(connection, &header_size);
    rd_kafka_header_add(headers, name, -1, header_value, (ssize_t)header_size);
    free(name);
    free(header_value);
  }
  struct timespec send_time = {times->intended_time_ns / NS_PER_S, times->intended_time_ns % NS_PER_S};
  while (get_time_ns() < times->intended_time_ns)
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &send_time, nullptr);
  times->send_time_ns = get_time_ns();
  rd_kafka_resp_err_t error = rd_kafka_producev(
      connection->client, RD_KAFKA_V_TOPIC(connection->topic), RD_KAFKA_V_PARTITION(partition),
      RD_KAFKA_V_MSGFLAGS(RD_KAFKA_MSG_F_FREE | RD_KAFKA_MSG_F_BLOCK), RD_KAFKA_V_KEY(key, key_size),
      RD_KAFKA_V_VALUE(value, value_size), RD_KAFKA_V_HEADERS(headers), RD_KAFKA_V_OPAQUE(times),
      RD_KAFKA_V_END);
  free(key);
  // librdkafka owns `value` and `headers` only if it accepts the record, and then passes `times` to
  // `handle_delivery`.
  if (!error) return;  // NOLINT(clang-analyzer-unix.Malloc)
  write_error(connection, rd_kafka_err2str(error));
  if (headers) rd_kafka_headers_destroy(headers);
  free(value);
  free(times);
}

static void *poll_deliveries(void *argument) {
  Connection *connection = argument;
  while (!connection->is_finished) rd_kafka_poll(connection->client, FLUSH_INTERVAL_MS);
  return nullptr;
}

static void run_producer(Connection *connection, bool is_transactional) {
  rd_kafka_t *client = connection->client;
  // Fetch the topic's metadata before the first record is due.
  rd_kafka_topic_t *topic = rd_kafka_topic_new(client, connection->topic, nullptr);
  const rd_kafka_metadata_t *metadata;
  rd_kafka_resp_err_t error = rd_kafka_metadata(client, 0, topic, &metadata, REQUEST_TIMEOUT_MS);
  if (error) write_error(connection, rd_kafka_err2str(error));
  else rd_kafka_metadata_destroy(metadata);
  bool is_healthy = !error;
  if (is_healthy && is_transactional)
    is_healthy = check_success(connection, rd_kafka_init_transactions(client, REQUEST_TIMEOUT_MS));
  if (is_healthy) write_ready(connection, 0);
  for (int command; is_healthy && (command = fgetc(connection->input)) != EOF;) {
    if (command == 'R') {
      send_record(connection);
      continue;
    }
    if (command == 'B') {
      is_healthy = check_success(connection, rd_kafka_begin_transaction(client));
      continue;
    }
    // Without a flush, the aborted records would never reach the broker.
    if (command == 'A') rd_kafka_flush(client, -1);
    auto end_transaction = command == 'C' ? rd_kafka_commit_transaction : rd_kafka_abort_transaction;
    if (!check_success(connection, end_transaction(client, -1))) break;
    FILE *output = begin_event(connection, command);
    write_i64(output, get_time_ns());
    funlockfile(output);
  }
  rd_kafka_flush(client, -1);
  rd_kafka_topic_destroy(topic);
}

static void handle_rebalance(rd_kafka_t *client, rd_kafka_resp_err_t event,
                             rd_kafka_topic_partition_list_t *partitions, void *connection) {
  bool is_assignment = event == RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
  if (strcmp(rd_kafka_rebalance_protocol(client), "COOPERATIVE") != 0)
    rd_kafka_assign(client, is_assignment ? partitions : nullptr);
  else if (is_assignment)
    check_success(connection, rd_kafka_incremental_assign(client, partitions));
  else
    check_success(connection, rd_kafka_incremental_unassign(client, partitions));
  rd_kafka_topic_partition_list_t *assignment;
  if (rd_kafka_assignment(client, &assignment)) return;
  write_ready(connection, assignment->cnt);
  rd_kafka_topic_partition_list_destroy(assignment);
}

static void write_record(Connection *connection, const rd_kafka_message_t *message) {
  int64_t receive_time_ns = get_time_ns();
  FILE *output = begin_event(connection, 'R');
  write_i64(output, receive_time_ns);
  write_i64(output, message->offset);
  write_i32(output, message->partition);
  write_bytes(output, message->key, message->key_len);
  write_bytes(output, message->payload, message->len);
  rd_kafka_headers_t *headers;
  size_t header_count = rd_kafka_message_headers(message, &headers) ? 0 : rd_kafka_header_cnt(headers);
  write_i32(output, (int32_t)header_count);
  for (size_t index = 0; index < header_count; index++) {
    const char *name;
    const void *value;
    size_t value_size;
    rd_kafka_header_get_all(headers, index, &name, &value, &value_size);
    write_bytes(output, name, strlen(name));
    write_bytes(output, value, value_size);
  }
  funlockfile(output);
}

static void *wait_for_end_of_input(void *argument) {
  Connection *connection = argument;
  fgetc(connection->input);
  connection->is_finished = true;
  return nullptr;
}

static void run_consumer(Connection *connection) {
  rd_kafka_poll_set_consumer(connection->client);
  rd_kafka_topic_partition_list_t *topics = rd_kafka_topic_partition_list_new(1);
  rd_kafka_topic_partition_list_add(topics, connection->topic, RD_KAFKA_PARTITION_UA);
  rd_kafka_resp_err_t error = rd_kafka_subscribe(connection->client, topics);
  rd_kafka_topic_partition_list_destroy(topics);
  if (error) write_error(connection, rd_kafka_err2str(error));
  while (!connection->is_finished) {
    rd_kafka_message_t *message = rd_kafka_consumer_poll(connection->client, FLUSH_INTERVAL_MS);
    if (!message) continue;
    if (message->err) write_error(connection, rd_kafka_message_errstr(message));
    else write_record(connection, message);
    rd_kafka_message_destroy(message);
  }
  rd_kafka_consumer_close(connection->client);
}

static void *flush_until_finished(void *argument) {
  Connection *connection = argument;
  while (!connection->is_finished) {
    usleep(FLUSH_INTERVAL_MS * 1000);
    fflush(connection->output);
  }
  return nullptr;
}

static pthread_t spawn_thread(void *(*function)(void *), Connection *connection) {
  pthread_t thread;
  if (pthread_create(&thread, nullptr, function, connection)) errx(1, "cannot create a thread");
  return thread;
}

static void run_client(Connection *connection) {
  bool is_producer = fgetc(connection->input) == 'P';
  connection->topic = read_bytes(connection, nullptr);
  rd_kafka_conf_t *config = rd_kafka_conf_new();
  rd_kafka_conf_set_opaque(config, connection);
  if (is_producer) rd_kafka_conf_set_dr_msg_cb(config, handle_delivery);
  else rd_kafka_conf_set_rebalance_cb(config, handle_rebalance);
  char error_message[512];
  bool is_valid = true, is_transactional = false;
  for (int32_t remaining_count = read_i32(connection); remaining_count > 0; remaining_count--) {
    char *name = read_bytes(connection, nullptr);
    char *value = read_bytes(connection, nullptr);
    if (!name || !value) errx(1, "a property has a null name or value");
    is_transactional |= strcmp(name, "transactional.id") == 0;
    is_valid = is_valid && !rd_kafka_conf_set(config, name, value, error_message, sizeof error_message);
    free(name);
    free(value);
  }
  rd_kafka_type_t client_type = is_producer ? RD_KAFKA_PRODUCER : RD_KAFKA_CONSUMER;
  if (is_valid) connection->client = rd_kafka_new(client_type, config, error_message, sizeof error_message);
  if (!connection->client) {
    write_error(connection, error_message);
    rd_kafka_conf_destroy(config);
    return;
  }
  pthread_t flush_thread = spawn_thread(flush_until_finished, connection);
  pthread_t role_thread = spawn_thread(is_producer ? poll_deliveries : wait_for_end_of_input, connection);
  if (is_producer) run_producer(connection, is_transactional);
  else run_consumer(connection);
  connection->is_finished = true;
  pthread_join(flush_thread, nullptr);
  pthread_join(role_thread, nullptr);
  rd_kafka_destroy(connection->client);
}

static void *serve_connection(void *argument) {
  Connection *connection = argument;
  setvbuf(connection->input, connection->buffers[0], _IOFBF, BUFFER_BYTES);
  setvbuf(connection->output, connection->buffers[1], _IOFBF, BUFFER_BYTES);
  run_client(connection);
  fclose(connection->output);
  fclose(connection->input);
  free(connection->topic);
  free(connection);
  return nullptr;
}

int main(int argument_count, char **arguments) {
  if (argument_count != 2) errx(2, "usage: driver SOCKET_PATH");
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s", arguments[1]);
  int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 4096))
    err(1, "cannot listen on %s", arguments[1]);
  puts(rd_kafka_version_str());
  fflush(stdout);
  while (true) {
    int descriptor = accept(listener, nullptr, nullptr);
    int output_descriptor = descriptor < 0 ? -1 : dup(descriptor);
    if (output_descriptor < 0) err(1, "cannot accept a connection");
    setsockopt(descriptor, SOL_SOCKET, SO_SNDBUF, &(int){4 * BUFFER_BYTES}, sizeof(int));
    Connection *connection = allocate_zeroed(sizeof *connection);
    connection->input = fdopen(descriptor, "r");
    connection->output = fdopen(output_descriptor, "w");
    if (!connection->input || !connection->output) err(1, "cannot open a connection's streams");
    pthread_detach(spawn_thread(serve_connection, connection));
  }
}
