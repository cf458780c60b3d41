// Command sarama implements the group action in clients.py with the sarama client.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/IBM/sarama"
)

type offsetPrinter struct{}

func (offsetPrinter) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (offsetPrinter) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (offsetPrinter) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Println(message.Partition, message.Offset)
		session.MarkMessage(message, "")
	}
	return nil
}

func runGroupMember(address, topic string) error {
	settings := sarama.NewConfig()
	settings.Consumer.Offsets.Initial = sarama.OffsetOldest
	group, err := sarama.NewConsumerGroup([]string{address}, topic, settings)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{topic}, offsetPrinter{}); err != nil {
			return err
		}
	}
	return group.Close()
}

func main() {
	if err := runGroupMember(os.Args[2], os.Args[3]); err != nil {
		log.Fatal(err)
	}
}
