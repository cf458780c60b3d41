import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.StandardProtocolFamily;
import java.net.StandardSocketOptions;
import java.net.UnixDomainSocketAddress;
import java.nio.channels.Channels;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.time.Duration;
import java.util.Collection;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Runs Kafka's Java client for a benchmark. Argument: SOCKET_PATH. Each connection to that Unix
 * socket is one producer or consumer. bench/src/driver/protocol.rs defines the messages.
 */
public final class Driver {
  private static final int BUFFER_BYTES = 256 << 10;
  private static final Duration FLUSH_INTERVAL = Duration.ofMillis(25);

  private final SocketChannel channel;
  private final DataInputStream input;
  private final DataOutputStream output;

  private interface EventWriter {
    void writeFields() throws IOException;
  }

  private Driver(SocketChannel channel) {
    this.channel = channel;
    input =
        new DataInputStream(
            new BufferedInputStream(Channels.newInputStream(channel), BUFFER_BYTES));
    output =
        new DataOutputStream(
            new BufferedOutputStream(Channels.newOutputStream(channel), BUFFER_BYTES));
  }

  public static void main(String[] arguments) throws IOException {
    ServerSocketChannel server = ServerSocketChannel.open(StandardProtocolFamily.UNIX);
    server.bind(UnixDomainSocketAddress.of(arguments[0]), 4096);
    Properties buildInfo = new Properties();
    buildInfo.load(KafkaProducer.class.getResourceAsStream("/kafka/kafka-version.properties"));
    System.out.println(buildInfo.getProperty("version") + ", JDK " + Runtime.version());
    while (true) {
      SocketChannel channel = server.accept();
      channel.setOption(StandardSocketOptions.SO_SNDBUF, 4 * BUFFER_BYTES);
      Thread.ofPlatform().start(() -> serveConnection(channel));
    }
  }

  private static void serveConnection(SocketChannel channel) {
    try (channel) {
      Driver driver = new Driver(channel);
      Thread.ofPlatform().start(driver::flushUntilClosed);
      driver.runClient();
      driver.flushOutput();
    } catch (IOException error) {
      error.printStackTrace();
    }
  }

  private void runClient() throws IOException {
    int role = input.readByte();
    String topic = readString();
    Properties properties = new Properties();
    for (int remainingCount = input.readInt(); remainingCount > 0; remainingCount--) {
      properties.put(readString(), readString());
    }
    try {
      if (role == 'P') {
        runProducer(topic, properties);
      } else {
        runConsumer(topic, properties);
      }
    } catch (RuntimeException | Error error) {
      writeError(error);
    }
  }

  private void runProducer(String topic, Properties properties) throws IOException {
    var serializer = new ByteArraySerializer();
    try (var producer = new KafkaProducer<>(properties, serializer, serializer)) {
      producer.partitionsFor(topic);
      if (properties.containsKey("transactional.id")) {
        producer.initTransactions();
      }
      writeEvent('Y', () -> output.writeInt(0));
      for (int command; (command = input.read()) >= 0; ) {
        switch (command) {
          case 'R' -> sendRecord(producer, topic);
          case 'B' -> producer.beginTransaction();
          case 'C' -> producer.commitTransaction();
          default -> {
            // Without a flush, the aborted records would never reach the broker.
            producer.flush();
            producer.abortTransaction();
          }
        }
        if (command == 'C' || command == 'A') {
          writeEvent(command, () -> output.writeLong(System.nanoTime()));
        }
      }
    }
  }

  private void sendRecord(KafkaProducer<byte[], byte[]> producer, String topic) throws IOException {
    long intendedTimeNs = input.readLong();
    int partition = input.readInt();
    var record =
        new ProducerRecord<>(topic, partition < 0 ? null : partition, readBytes(), readBytes());
    for (int remainingCount = input.readInt(); remainingCount > 0; remainingCount--) {
      record.headers().add(readString(), readBytes());
    }
    for (long delayNs; (delayNs = intendedTimeNs - System.nanoTime()) > 0; ) {
      LockSupport.parkNanos(delayNs);
    }
    long sendTimeNs = System.nanoTime();
    producer.send(
        record,
        (_, error) -> {
          long ackTimeNs = System.nanoTime();
          if (error != null) {
            writeError(error);
            return;
          }
          writeEvent(
              'K',
              () -> {
                output.writeLong(intendedTimeNs);
                output.writeLong(sendTimeNs);
                output.writeLong(ackTimeNs);
              });
        });
  }

  private void runConsumer(String topic, Properties properties) {
    var deserializer = new ByteArrayDeserializer();
    try (var consumer = new KafkaConsumer<>(properties, deserializer, deserializer)) {
      Thread.ofPlatform().start(() -> runAtEndOfInput(consumer::wakeup));
      consumer.subscribe(
          List.of(topic),
          new ConsumerRebalanceListener() {
            @Override
            public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
              writeEvent('Y', () -> output.writeInt(consumer.assignment().size()));
            }

            @Override
            public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
              int remainingCount = consumer.assignment().size() - partitions.size();
              writeEvent('Y', () -> output.writeInt(remainingCount));
            }
          });
      while (true) {
        var records = consumer.poll(Duration.ofSeconds(1));
        long receiveTimeNs = System.nanoTime();
        records.forEach(record -> writeEvent('R', () -> writeRecord(receiveTimeNs, record)));
      }
    } catch (WakeupException _) {
      // The input has ended, and closing the consumer has committed its offsets.
    }
  }

  private void writeRecord(long receiveTimeNs, ConsumerRecord<byte[], byte[]> record)
      throws IOException {
    output.writeLong(receiveTimeNs);
    output.writeLong(record.offset());
    output.writeInt(record.partition());
    writeBytes(record.key());
    writeBytes(record.value());
    Header[] headers = record.headers().toArray();
    output.writeInt(headers.length);
    for (Header header : headers) {
      writeBytes(header.key().getBytes(UTF_8));
      writeBytes(header.value());
    }
  }

  private void runAtEndOfInput(Runnable action) {
    try {
      input.read();
    } catch (IOException error) {
      error.printStackTrace();
    }
    action.run();
  }

  private byte[] readBytes() throws IOException {
    int length = input.readInt();
    if (length < 0) {
      return null;
    }
    byte[] bytes = new byte[length];
    input.readFully(bytes);
    return bytes;
  }

  private String readString() throws IOException {
    return new String(readBytes(), UTF_8);
  }

  private void writeBytes(byte[] bytes) throws IOException {
    output.writeInt(bytes == null ? -1 : bytes.length);
    if (bytes != null) {
      output.write(bytes);
    }
  }

  private void writeError(Throwable error) {
    String message = error + (error.getCause() == null ? "" : ": " + error.getCause());
    writeEvent('E', () -> writeBytes(message.getBytes(UTF_8)));
  }

  private synchronized void writeEvent(int eventType, EventWriter eventWriter) {
    try {
      output.writeByte(eventType);
      eventWriter.writeFields();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  private synchronized void flushOutput() throws IOException {
    output.flush();
  }

  private void flushUntilClosed() {
    try {
      while (channel.isOpen()) {
        Thread.sleep(FLUSH_INTERVAL);
        flushOutput();
      }
    } catch (IOException | InterruptedException _) {
      // The connection has closed.
    }
  }
}
