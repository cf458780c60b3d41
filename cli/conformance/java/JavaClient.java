import java.io.BufferedReader;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Implements the command line in clients.py with Kafka's Java client. */
public final class JavaClient {
  private JavaClient() {}

  public static void main(String[] arguments) throws ExecutionException, InterruptedException {
    if (arguments[0].equals("produce")) {
      produceRecords(arguments[1], arguments[2], arguments[3]);
    } else if (arguments[0].equals("group")) {
      runGroupMember(arguments[1], arguments[2], arguments[3]);
    } else {
      consumeRecords(arguments[1], arguments[2], Integer.parseInt(arguments[3]));
    }
  }

  private static Properties loadSettings(Map<String, Object> baseSettings) {
    var settings = new Properties();
    settings.putAll(baseSettings);
    try (var file = new FileInputStream(System.getenv().getOrDefault("CLIENT_PROPERTIES", "/dev/null"))) {
      settings.load(file);
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
    return settings;
  }

  private static void produceRecords(String address, String topic, String codec)
      throws ExecutionException, InterruptedException {
    var settings = loadSettings(Map.of("bootstrap.servers", address, "compression.type", codec));
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    var serializer = new StringSerializer();
    try (var producer = new KafkaProducer<>(settings, serializer, serializer)) {
      List<Future<RecordMetadata>> futures = new ArrayList<>();
      for (String line : input.lines().toList()) {
        String[] fields = line.split(" ");
        var record = new ProducerRecord<>(topic, fields[0], fields[1]);
        record.headers().add("codec", codec.getBytes(StandardCharsets.UTF_8));
        futures.add(producer.send(record));
      }
      for (var future : futures) {
        future.get();
      }
    }
  }

  private static void runGroupMember(String address, String topic, String extraSettings) {
    var settings =
        loadSettings(Map.of("bootstrap.servers", address, "group.id", topic, "auto.offset.reset", "earliest"));
    for (String setting :
        extraSettings.equals("default") ? new String[0] : extraSettings.split(",")) {
      settings.put(setting.split("=")[0], setting.split("=")[1]);
    }
    var stopRequested = new AtomicBoolean();
    var consumerClosed = new CompletableFuture<Void>();
    Runtime.getRuntime()
        .addShutdownHook(
            new Thread(
                () -> {
                  stopRequested.set(true);
                  consumerClosed.join();
                }));
    var deserializer = new StringDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, deserializer, deserializer)) {
      consumer.subscribe(List.of(topic));
      while (!stopRequested.get()) {
        for (var record : consumer.poll(Duration.ofMillis(100))) {
          System.out.println(record.partition() + " " + record.offset());
        }
      }
    } finally {
      consumerClosed.complete(null);
    }
  }

  private static void consumeRecords(String address, String topic, int recordCount) {
    var settings = loadSettings(Map.of("bootstrap.servers", address, "enable.auto.commit", false));
    var deserializer = new StringDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, deserializer, deserializer)) {
      var partitions =
          consumer.partitionsFor(topic).stream()
              .map(info -> new TopicPartition(topic, info.partition()))
              .toList();
      consumer.assign(partitions);
      consumer.seekToBeginning(partitions);
      var output = new StringBuilder();
      for (int consumedCount = 0; consumedCount < recordCount; ) {
        for (var record : consumer.poll(Duration.ofSeconds(1))) {
          var codec = new String(record.headers().lastHeader("codec").value(), StandardCharsets.UTF_8);
          output.append(
              "%d %d %s %s codec=%s%n"
                  .formatted(record.partition(), record.offset(), record.key(), record.value(), codec));
          consumedCount++;
        }
      }
      System.out.print(output);
    }
  }
}
