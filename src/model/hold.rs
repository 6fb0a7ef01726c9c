//! Why work that is ready has to wait.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Hold {
    #[error("this is a dry run")]
    DryRun,
    #[error("the agent is stopping")]
    Stopping,
    #[error("the state file cannot be written")]
    StoreFailing,
    #[error("the lease cannot be renewed")]
    LeaseFailing,
    /// This agent has just got the lease, and a call by the previous holder may still be running.
    #[error("the agent is taking over")]
    TakingOver,
    #[error("the agent is paused")]
    Paused,
    #[error("the conductor is being restarted")]
    ConductorRestarting,
    #[error("its conductor is at the cap")]
    ConductorFull,
    #[error("every worker is making a call")]
    NoThread,
    #[error("Ironic's {0} is reached")]
    ConcurrencyLimit(&'static str),
    #[error("its conductor is down")]
    ConductorDown,
    #[error("its batch is paused")]
    BatchPaused,
    #[error("the canary has not passed")]
    Canary,
    #[error("--max-failures allows no more nodes under way until some succeed")]
    MaxFailures,
    #[error("--parallel allows no more nodes to be down")]
    Parallel,
    #[error("--per allows no more nodes of its group to be down")]
    GroupLimit,
    #[error("an earlier group of --by is not done")]
    EarlierGroup,
}
