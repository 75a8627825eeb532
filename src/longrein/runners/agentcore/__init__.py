"""Episodes that an app plays, under the contract of Amazon Bedrock AgentCore."""
