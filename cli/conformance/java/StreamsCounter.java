import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;

/**
 * Counts the occurrences of each value in INPUT_TOPIC, and writes every update to OUTPUT_TOPIC.
 * Arguments: ADDRESS STATE_DIRECTORY INPUT_TOPIC OUTPUT_TOPIC.
 */
public final class StreamsCounter {
  private StreamsCounter() {}

  public static void main(String[] arguments) {
    var builder = new StreamsBuilder();
    builder
        .<String, String>stream(arguments[2])
        .groupBy((key, word) -> word)
        .count()
        .toStream()
        .mapValues(count -> Long.toString(count))
        .to(arguments[3]);
    var settings = new Properties();
    settings.put("bootstrap.servers", arguments[0]);
    settings.put("state.dir", arguments[1]);
    settings.put("application.id", "counter");
    settings.put("processing.guarantee", "exactly_once_v2");
    settings.put("default.key.serde", Serdes.StringSerde.class);
    settings.put("default.value.serde", Serdes.StringSerde.class);
    // With no cache every update is written, so a lost or duplicated update is detectable.
    settings.put("statestore.cache.max.bytes", 0);
    // With static membership, a restarted instance does not wait for the old session to time out.
    settings.put("group.instance.id", "counter");
    settings.put("reconnect.backoff.max.ms", 100);
    var streams = new KafkaStreams(builder.build(), settings);
    streams.setUncaughtExceptionHandler(
        error -> {
          error.printStackTrace();
          Runtime.getRuntime().halt(1);
          return StreamThreadExceptionResponse.SHUTDOWN_CLIENT;
        });
    streams.start();
  }
}
