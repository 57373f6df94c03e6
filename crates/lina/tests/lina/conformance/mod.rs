//! Runs the checks of `lina-conformance` on each of Lina's adapters.

use lina_conformance::{Fixture, declare_tests};
use lina_testbed::{Broker, Kind, RabbitMq};

async fn create_fixture(url: &str) -> Fixture {
    Fixture::new(lina::transport::from_url(url).unwrap().transport).await
}

mod memory {
    use super::*;

    declare_tests! {
        fixture: create_fixture("memory:"),
    }
}

mod file {
    use super::*;

    declare_tests! {
        fixture: Fixture::from_factory(|directory| {
            let url = format!("file:{}/queue", directory.display());
            lina::transport::from_url(&url).unwrap().transport
        }),
    }
}

mod rabbitmq {
    use super::*;

    declare_tests! {
        #[ignore = "needs RabbitMQ"]
        fixture: create_fixture(&RabbitMq::shared().url()),
    }
}

mod activemq {
    use super::*;

    declare_tests! {
        #[ignore = "needs ActiveMQ"]
        fixture: create_fixture(&Broker::shared(Kind::ActiveMq).url()),
    }
}

mod artemis {
    use super::*;

    declare_tests! {
        #[ignore = "needs Artemis"]
        fixture: create_fixture(&Broker::shared(Kind::Artemis).url()),
    }
}

mod hornetq {
    use super::*;

    declare_tests! {
        #[ignore = "needs HornetQ"]
        fixture: create_fixture(&Broker::shared(Kind::HornetQ).url()),
    }
}

mod kafka {
    use super::*;

    declare_tests! {
        #[ignore = "needs Kafka"]
        fixture: create_fixture(&Broker::shared(Kind::Kafka).url()),
    }
}

mod nats {
    use super::*;

    declare_tests! {
        #[ignore = "needs NATS"]
        fixture: create_fixture(&Broker::shared(Kind::Nats).url()),
    }
}
