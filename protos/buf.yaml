version: v2
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_MESSAGE
    - COMMENT_FIELD
    - COMMENT_ENUM
breaking:
  use:
    - FILE
  # The released protos leave these options unset. The Java and C# values equal the generators' defaults.
  except:
    - FILE_SAME_CSHARP_NAMESPACE
    - FILE_SAME_GO_PACKAGE
    - FILE_SAME_JAVA_PACKAGE
